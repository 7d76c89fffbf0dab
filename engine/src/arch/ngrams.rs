//! N-gram embeddings: each token takes rows of a very large table, by hashes of it and the tokens before it.

/// The shape of a layer's n-gram embedding, which is alike in every layer that has one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Ngrams {
    /// The most tokens in one. The fewest are two.
    pub size: usize,
    /// How many rows a token takes for each length.
    pub heads_per_ngram: usize,
    /// That of all those rows together.
    pub width: usize,
    /// About how many rows each head has to choose from.
    pub rows_per_head: usize,
    /// The token that ends a text. No n-gram reaches back past it, and it stands for what is missing.
    pub eos: u32,
}

/// The numbers that turn n-grams into rows of one table.
pub(crate) struct NgramHash {
    /// For the token itself, and then for each earlier one.
    pub multipliers: Vec<i64>,
    /// Each head's count of rows, and its first.
    pub sizes: Vec<i64>,
    pub offsets: Vec<i64>,
}

impl Ngrams {
    pub fn heads(self) -> usize {
        (self.size - 1) * self.heads_per_ngram
    }

    pub fn row_width(self) -> usize {
        self.width / self.heads()
    }

    /// Each head's row for the token `id`, which follows `before`.
    pub fn rows(self, hash: &NgramHash, before: &[u32], id: u32) -> impl Iterator<Item = usize> {
        let earlier = before.iter().rev().copied().take_while(move |id| *id != self.eos);
        let tokens = [id].into_iter().chain(earlier).chain(std::iter::repeat(self.eos));
        let hashes = tokens.zip(&hash.multipliers).scan(0, |mixed, (id, multiplier)| {
            *mixed ^= i64::from(id).wrapping_mul(*multiplier);
            Some(*mixed)
        });
        let of_heads =
            hashes.skip(1).flat_map(move |it| std::iter::repeat_n(it, self.heads_per_ngram));
        let heads = hash.sizes.iter().zip(&hash.offsets);
        of_heads
            .zip(heads)
            .map(|(mixed, (size, offset))| (mixed.rem_euclid(*size) + offset) as usize)
    }
}
