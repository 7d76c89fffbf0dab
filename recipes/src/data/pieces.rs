//! Cuts a document into examples of at most `max_length` tokens, as its tokens come.

use super::Example;

pub(super) struct Cutter {
    most: usize,
    /// The tokens that are in no piece yet.
    rest: Vec<u32>,
}

impl Cutter {
    pub fn new(max_length: usize) -> Self {
        Self { most: max_length.max(2), rest: Vec::new() }
    }

    /// The pieces that these tokens complete. With the document's last, that is all of them.
    pub fn cut(&mut self, tokens: Vec<u32>, is_last: bool) -> Vec<Example> {
        self.rest.extend(tokens);
        let most = self.most;
        let mut rest = &self.rest[..];
        let mut pieces = Vec::new();
        while rest.len() > if is_last { 1 } else { most + 1 } {
            // EOS alone in the last piece would have nothing to be predicted from.
            let length = if rest.len() == most + 1 && most > 2 { most - 1 } else { most };
            let (piece, after) = rest.split_at(length.min(rest.len()));
            let labels = piece.iter().copied().map(Some).collect();
            pieces.push(Example::new(piece.to_vec(), labels));
            rest = after;
        }
        self.rest = if is_last { Vec::new() } else { rest.to_vec() };
        pieces
    }
}
