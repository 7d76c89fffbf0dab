//! Examples laid end to end in micro-batches, with no padding.

use std::ops::Range;

use rpipe_devices::{BumpAllocator, DType, Matrix, Region};
use rpipe_schedules::Payload;

use crate::arch::rope::AngleTable;
use crate::border::ActivationLayout;
use crate::error::{Error, Result};

/// One row of training data.
#[derive(Clone, Copy, Debug)]
pub struct Example<'a> {
    /// Its tokens.
    pub input_ids: &'a [u32],
    /// For each token, what the tokens before it should predict, if it is a loss token.
    pub labels: &'a [Option<u32>],
    /// For each token, what its loss is multiplied by, if that is not 1.
    pub weights: Option<&'a [f32]>,
}

/// How many values of each token travel with a micro-batch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Widths {
    /// From one unit to the next.
    pub activation: ActivationLayout,
    /// RoPE's cosines and sines.
    pub angles: usize,
    /// What an app's own loss compares an output with.
    pub expected: usize,
}

/// Consecutive examples of a step. For an app's own layers, each is one token and one loss token.
#[derive(Debug, Default)]
pub(crate) struct MicroBatch {
    /// How many of the step's tokens come before it.
    pub first_token: usize,
    pub ids: Vec<u32>,
    /// For each token, the start and the end of its example.
    bounds: Vec<[u32; 2]>,
    /// The tokens whose successors are loss tokens, and those loss tokens.
    loss_rows: Vec<u32>,
    labels: Vec<u32>,
    /// Of each loss token's loss.
    pub weights: Vec<f32>,
    /// For an app's own layers, the examples' values, which take the place of an embedding's.
    pub inputs: Vec<f32>,
    expected: Vec<f32>,
    /// How many of the step's examples come before it.
    pub first_example: usize,
    /// Only while text is generated.
    pub decoded: Option<Decoded>,
}

/// The newest tokens of some texts that are being generated.
#[derive(Debug)]
pub(crate) struct Decoded {
    /// Which of the layout's groups of texts they are in.
    pub group: usize,
    /// Whether it has one token of each text, and then any padding. Otherwise it has pieces of prompts.
    pub is_step: bool,
    pub pieces: Vec<TextPiece>,
    /// In a step: see [`BatchView::cache_rows`].
    pub cache_rows: Vec<[u32; 3]>,
}

/// Consecutive tokens of one text.
#[derive(Debug)]
pub(crate) struct TextPiece {
    /// Which of its group's caches the text has.
    pub slot: usize,
    /// The text, up to the end of the piece.
    pub ids: Vec<u32>,
    /// The position of the piece's first token.
    pub first: usize,
    /// The length of the whole text so far, on which RoPE may depend.
    pub length: usize,
    /// The slots of the same prompt, which get a copy of its caches.
    pub forks: Vec<usize>,
}

impl TextPiece {
    pub fn positions(&self) -> Range<usize> {
        self.first..self.ids.len()
    }
}

/// A micro-batch's description, on a device.
#[derive(Clone, Copy)]
pub(crate) struct BatchView {
    /// f32 `[tokens, head_dim]`.
    pub angles: Matrix,
    /// u32 `[tokens, 2]`.
    pub bounds: Matrix,
    /// u32 `[loss_tokens, 1]`.
    pub loss_rows: Matrix,
    /// u32 `[loss_tokens, 1]`.
    pub labels: Matrix,
    /// f32 `[loss_tokens, 1]`.
    pub weights: Matrix,
    /// f32 `[loss_tokens, Widths::expected]`.
    #[cfg_attr(not(feature = "burn"), expect(dead_code))]
    pub expected: Matrix,
    /// In a step of decoding, u32 `[tokens, 3]`: the start and the end of each text in the KV cache, and
    /// its newest row.
    pub cache_rows: Matrix,
}

/// A text, of which a micro-batch has the tokens from `first` on. In the end it has `length`.
pub(crate) struct TextSpan<'a> {
    pub ids: &'a [u32],
    pub first: usize,
    pub length: usize,
}

/// The text of a row that only pads a step of decoding.
const PADDING: &[u32] = &[0];

fn tokens_of(examples: &[Example]) -> usize {
    examples.iter().map(|example| example.input_ids.len()).sum()
}

/// Groups rows in order, up to `limit` tokens. A longer row goes alone.
pub(crate) fn group(lengths: impl Iterator<Item = usize>, limit: usize) -> Vec<Range<usize>> {
    let mut groups = Vec::<Range<usize>>::new();
    let mut tokens = 0;
    for (index, length) in lengths.enumerate() {
        match groups.last_mut() {
            Some(group) if tokens + length <= limit => {
                group.end += 1;
                tokens += length;
            }
            _ => {
                groups.push(index..index + 1);
                tokens = length;
            }
        }
    }
    groups
}

/// Refuses what the model or the planned buffers cannot take.
pub(crate) fn check(examples: &[Example], vocabulary: usize, longest: usize) -> Result<()> {
    if examples.is_empty() {
        return Err(Error::setup("the batch is empty", "give it at least one example"));
    }
    for (index, Example { input_ids, labels, weights }) in examples.iter().enumerate() {
        let refuse = |problem: String, help: &str| {
            Err(Error::setup(format!("example {index} of the batch {problem}"), help))
        };
        let length = input_ids.len();
        if length == 0 || labels.len() != length {
            let problem = format!("has {length} tokens and {} labels", labels.len());
            return refuse(problem, "give at least one token, and a label for each");
        }
        if let Some(weights) = weights.filter(|it| it.len() != length) {
            let problem = format!("has {length} tokens and {} weights", weights.len());
            return refuse(problem, "give a weight for each token, even one that is no loss token");
        }
        if let Some(weight) = weights.iter().copied().flatten().find(|it| !it.is_finite()) {
            return refuse(format!("has a weight of {weight}"), "give finite weights");
        }
        if length > longest {
            let problem = format!("has {length} tokens, and the run was planned for {longest}");
            return refuse(
                problem,
                "shorten it, or set data.train = \"app\" to size the buffers for data.max_length",
            );
        }
        let mut ids = input_ids.iter().chain(labels.iter().flatten());
        if let Some(id) = ids.find(|&&id| id as usize >= vocabulary) {
            let problem = format!("has token {id}, outside the vocabulary of {vocabulary}");
            return refuse(problem, "tokenise with the model's own tokenizer");
        }
    }
    if !examples.iter().any(|example| example.labels[1..].iter().any(Option::is_some)) {
        let help = "label at least one token that is not the first of its example";
        return Err(Error::setup("the batch has no loss token", help));
    }
    Ok(())
}

/// Refuses runs of `size` examples that are not whole, or that no micro-batch could hold.
pub(crate) fn check_groups(examples: &[Example], size: usize, longest: usize) -> Result<()> {
    if size == 0 || !examples.len().is_multiple_of(size) {
        let problem = format!("{} examples do not make groups of {size}", examples.len());
        return Err(Error::setup(problem, "give whole groups"));
    }
    match examples.chunks(size).map(tokens_of).enumerate().find(|(_, tokens)| *tokens > longest) {
        Some((index, tokens)) => Err(Error::setup(
            format!(
                "group {index} of the batch has {tokens} tokens, and the run was planned for {longest}"
            ),
            "set data.max_length to the tokens of the longest group",
        )),
        None => Ok(()),
    }
}

/// The bytes that travel with a micro-batch of this size.
pub(crate) fn payload(widths: Widths, dtype: DType, tokens: usize, loss_tokens: usize) -> Payload {
    Payload {
        activation: tokens * widths.activation.width() * dtype.size(),
        batch: BumpAllocator::measure(|allocator| {
            BatchView::allocate(allocator, widths, tokens, loss_tokens, 0)
        }),
        losses: loss_tokens.max(1) * size_of::<[f32; 2]>(),
    }
}

impl BatchView {
    fn allocate(
        allocator: &mut BumpAllocator,
        widths: Widths,
        tokens: usize,
        loss_tokens: usize,
        decoded_tokens: usize,
    ) -> Self {
        Self {
            angles: allocator.matrix(tokens, widths.angles, DType::F32),
            bounds: allocator.matrix(tokens, 2, DType::U32),
            loss_rows: allocator.matrix(loss_tokens, 1, DType::U32),
            labels: allocator.matrix(loss_tokens, 1, DType::U32),
            weights: allocator.matrix(loss_tokens, 1, DType::F32),
            expected: allocator.matrix(loss_tokens, widths.expected, DType::F32),
            cache_rows: allocator.matrix(decoded_tokens, 3, DType::U32),
        }
    }
}

impl MicroBatch {
    /// Cuts a step's checked examples into micro-batches of up to `limit` tokens.
    pub fn pack(examples: &[Example], limit: usize) -> Vec<Self> {
        Self::pack_groups(examples, 1, limit)
    }

    /// The same, with each run of `size` examples in one micro-batch.
    pub fn pack_groups(examples: &[Example], size: usize, limit: usize) -> Vec<Self> {
        let mut first_token = 0;
        let groups = group(examples.chunks(size).map(tokens_of), limit);
        let pack = |group: Range<usize>| {
            let first_example = group.start * size;
            let mut micro = Self { first_token, first_example, ..Self::default() };
            examples[first_example..group.end * size]
                .iter()
                .for_each(|example| micro.push(example));
            first_token += micro.tokens();
            micro
        };
        groups.into_iter().map(pack).collect()
    }

    /// The same for so many examples of an app's own layers.
    #[cfg(feature = "burn")]
    pub fn of_values(inputs: &[f32], expected: &[f32], examples: usize, limit: usize) -> Vec<Self> {
        let pack = |first_token: usize| {
            let count = limit.min(examples - first_token);
            let part = |all: &[f32]| {
                let width = all.len() / examples;
                all[first_token * width..][..count * width].to_vec()
            };
            Self {
                first_token,
                ids: vec![0; count],
                bounds: (0..count as u32).map(|row| [row, row + 1]).collect(),
                loss_rows: (0..count as u32).collect(),
                labels: vec![0; count],
                weights: vec![1.0; count],
                inputs: part(inputs),
                expected: part(expected),
                ..Self::default()
            }
        };
        (0..examples).step_by(limit).map(pack).collect()
    }

    /// Of these pieces, and any padding that they have rows of the cache for.
    pub fn of_texts(decoded: Decoded) -> Self {
        let mut micro = Self::default();
        for piece in &decoded.pieces {
            micro.ids.extend(&piece.ids[piece.first..]);
            micro.bounds.resize(micro.ids.len(), [0, piece.ids.len() as u32]);
        }
        let tokens = micro.ids.len().max(decoded.cache_rows.len());
        micro.ids.resize(tokens, PADDING[0]);
        micro.bounds.resize(tokens, [0, 1]);
        Self { decoded: Some(decoded), ..micro }
    }

    fn push(&mut self, example: &Example) {
        let start = self.ids.len() as u32;
        self.ids.extend(example.input_ids);
        self.bounds.resize(self.ids.len(), [start, self.ids.len() as u32]);
        for (at, label) in example.labels.iter().enumerate().skip(1) {
            if let Some(label) = label {
                self.loss_rows.push(start + at as u32 - 1);
                self.labels.push(*label);
                self.weights.push(example.weights.map_or(1.0, |weights| weights[at]));
            }
        }
    }

    pub fn tokens(&self) -> usize {
        self.ids.len()
    }

    pub fn loss_tokens(&self) -> usize {
        self.labels.len()
    }

    /// The length of each of its rows.
    pub fn rows(&self) -> impl Iterator<Item = usize> {
        self.bounds.chunk_by(PartialEq::eq).map(<[_]>::len)
    }

    /// How many loss tokens each has.
    pub fn loss_tokens_by_row(&self) -> impl Iterator<Item = usize> {
        let before = |token: u32| self.loss_rows.partition_point(|&row| row < token);
        let rows = self.bounds.chunk_by(PartialEq::eq).map(|row| row[0]);
        rows.map(move |[start, end]| before(end) - before(start))
    }

    /// Each of its texts.
    pub fn texts(&self) -> Vec<TextSpan<'_>> {
        let whole = |ids| TextSpan { ids, first: 0, length: ids.len() };
        let Some(Decoded { pieces, cache_rows, .. }) = &self.decoded else {
            let rows = self.bounds.chunk_by(PartialEq::eq).map(|row| row[0]);
            return rows
                .map(|[start, end]| whole(&self.ids[start as usize..end as usize]))
                .collect();
        };
        let own =
            pieces.iter().map(|it| TextSpan { ids: &it.ids, first: it.first, length: it.length });
        own.chain((pieces.len()..cache_rows.len()).map(|_| whole(PADDING))).collect()
    }

    /// The bytes that travel with it.
    pub fn payload(&self, widths: Widths, dtype: DType) -> Payload {
        let batch = BumpAllocator::measure(|allocator| self.allocate(allocator, widths));
        Payload { batch, ..payload(widths, dtype, self.tokens(), self.loss_tokens()) }
    }

    fn cache_rows(&self) -> &[[u32; 3]] {
        self.decoded.as_ref().map_or(&[], |decoded| &decoded.cache_rows)
    }

    fn allocate(&self, allocator: &mut BumpAllocator, widths: Widths) -> BatchView {
        let decoded_tokens = self.cache_rows().len();
        BatchView::allocate(allocator, widths, self.tokens(), self.loss_tokens(), decoded_tokens)
    }

    /// The length of the row that its average token is in.
    pub fn row_length(&self) -> f64 {
        let lengths = self.bounds.iter().map(|[start, end]| f64::from(end - start));
        lengths.sum::<f64>() / self.tokens() as f64
    }

    /// Writes what [`MicroBatch::view`] finds.
    pub fn describe(&self, angles: &AngleTable, bytes: &mut [u8]) {
        let mut at = 0;
        for TextSpan { ids, first, length } in self.texts() {
            let row: &[u8] = bytemuck::cast_slice(angles.rows(first..ids.len(), length));
            bytes[at..][..row.len()].copy_from_slice(row);
            at += row.len();
        }
        let [weights, expected] =
            [&self.weights, &self.expected].map(|it| bytemuck::cast_slice(it));
        let bounds = self.bounds.as_flattened();
        let cache_rows = self.cache_rows().as_flattened();
        for words in [bounds, &self.loss_rows, &self.labels, weights, expected, cache_rows] {
            at = at.next_multiple_of(rpipe_devices::ALIGN);
            bytes[at..][..size_of_val(words)].copy_from_slice(bytemuck::cast_slice(words));
            at += size_of_val(words);
        }
    }

    /// Its description, once that is in `region`.
    pub fn view(&self, region: Region, widths: Widths) -> BatchView {
        self.allocate(&mut BumpAllocator::new(region), widths)
    }
}

/// The length of the row that the average token of `rows` is in.
pub(crate) fn mean_length(rows: &[usize]) -> f64 {
    let rows = rows.iter().map(|&length| length as f64);
    rows.clone().map(|length| length * length).sum::<f64>() / rows.sum::<f64>()
}
