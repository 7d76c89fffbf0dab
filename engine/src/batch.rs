//! Examples laid end to end in micro-batches, with no padding.

use std::ops::Range;

use rpipe_devices::{Carver, DType, Matrix, Region};
use rpipe_schedules::Payload;

use crate::{Error, ModelConfig, Result};

/// One row of training data.
#[derive(Clone, Copy, Debug)]
pub struct Example<'a> {
    /// Its tokens.
    pub input_ids: &'a [u32],
    /// For each token, what the tokens before it should predict, if it is a target.
    pub labels: &'a [Option<u32>],
    /// For each token, what its loss is multiplied by, if that is not 1.
    pub weights: Option<&'a [f32]>,
}

/// Consecutive examples of a step.
#[derive(Debug, Default)]
pub(crate) struct MicroBatch {
    /// How many of the step's tokens come before it.
    pub first_token: usize,
    pub ids: Vec<u32>,
    /// For each token, the start and the end of its example.
    bounds: Vec<[u32; 2]>,
    /// The tokens whose successors are targets, and those targets.
    target_rows: Vec<u32>,
    labels: Vec<u32>,
    /// Of each target's loss.
    pub weights: Vec<f32>,
}

/// A micro-batch's description, on a device.
#[derive(Clone, Copy)]
pub(crate) struct BatchView {
    /// f32 `[tokens, head_dim]`.
    pub angles: Matrix,
    /// u32 `[tokens, 2]`.
    pub bounds: Matrix,
    /// u32 `[targets, 1]`.
    pub target_rows: Matrix,
    /// u32 `[targets, 1]`.
    pub labels: Matrix,
    /// f32 `[targets, 1]`.
    pub weights: Matrix,
}

/// What a router hands to each group of its experts, after the hidden state. A dense model's has no
/// columns.
#[derive(Clone, Copy)]
pub(crate) struct Carry {
    /// `[tokens, hidden]`: the experts' input.
    pub normed: Matrix,
    /// `[tokens, experts]`, which is zero where an expert is not chosen.
    pub weights: Matrix,
}

/// The hidden state and the carry, in an activation's `region`.
pub(crate) fn activation(
    region: Region,
    config: &ModelConfig,
    dtype: DType,
    tokens: usize,
) -> (Matrix, Carry) {
    let mut start = 0;
    let [x, normed, weights] = config.activation_widths().map(|cols| {
        let matrix = region.slice(start..region.bytes()).matrix(tokens, cols, dtype);
        start += tokens * cols * dtype.size();
        matrix
    });
    (x, Carry { normed, weights })
}

/// Groups rows in order, up to `limit` tokens. A longer row goes alone.
pub(crate) fn group(lengths: impl Iterator<Item = usize>, limit: usize) -> Vec<Range<usize>> {
    let (mut groups, mut tokens) = (Vec::<Range<usize>>::new(), 0);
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
            return refuse(problem, "give a weight for each token, even one that is no target");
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
        return Err(Error::setup("the batch has no target token", help));
    }
    Ok(())
}

/// The bytes that travel with a micro-batch of this size.
pub(crate) fn payload(
    config: &ModelConfig,
    dtype: DType,
    tokens: usize,
    targets: usize,
) -> Payload {
    Payload {
        activation: tokens * config.activation_width() * dtype.size(),
        batch: Carver::measure(|carver| BatchView::carve(carver, config.head_dim, tokens, targets)),
        losses: targets.max(1) * size_of::<[f32; 2]>(),
    }
}

impl BatchView {
    fn carve(carver: &mut Carver, head_dim: usize, tokens: usize, targets: usize) -> Self {
        Self {
            angles: carver.matrix(tokens, head_dim, DType::F32),
            bounds: carver.matrix(tokens, 2, DType::U32),
            target_rows: carver.matrix(targets, 1, DType::U32),
            labels: carver.matrix(targets, 1, DType::U32),
            weights: carver.matrix(targets, 1, DType::F32),
        }
    }
}

impl MicroBatch {
    /// Cuts a step's checked examples into micro-batches of up to `limit` tokens.
    pub fn pack(examples: &[Example], limit: usize) -> Vec<Self> {
        let mut first_token = 0;
        let groups = group(examples.iter().map(|example| example.input_ids.len()), limit);
        let pack = |group: Range<usize>| {
            let mut micro = Self { first_token, ..Self::default() };
            examples[group].iter().for_each(|example| micro.push(example));
            first_token += micro.tokens();
            micro
        };
        groups.into_iter().map(pack).collect()
    }

    fn push(&mut self, example: &Example) {
        let start = self.ids.len() as u32;
        self.ids.extend(example.input_ids);
        self.bounds.resize(self.ids.len(), [start, self.ids.len() as u32]);
        for (at, label) in example.labels.iter().enumerate().skip(1) {
            if let Some(label) = label {
                self.target_rows.push(start + at as u32 - 1);
                self.labels.push(*label);
                self.weights.push(example.weights.map_or(1.0, |weights| weights[at]));
            }
        }
    }

    pub fn tokens(&self) -> usize {
        self.ids.len()
    }

    pub fn targets(&self) -> usize {
        self.labels.len()
    }

    /// The length of the row that its average token is in.
    pub fn row_length(&self) -> f64 {
        let lengths = self.bounds.iter().map(|[start, end]| f64::from(end - start));
        lengths.sum::<f64>() / self.tokens() as f64
    }

    /// Writes what [`MicroBatch::view`] finds. `angles` has a row of `head_dim` for each position.
    pub fn describe(&self, angles: &[f32], head_dim: usize, bytes: &mut [u8]) {
        let rows = bytes.chunks_exact_mut(head_dim * size_of::<f32>());
        for (token, ([start, _], row)) in self.bounds.iter().zip(rows).enumerate() {
            let position = token - *start as usize;
            row.copy_from_slice(bytemuck::cast_slice(&angles[position * head_dim..][..head_dim]));
        }
        let mut at = self.tokens() * head_dim * size_of::<f32>();
        let weights = bytemuck::cast_slice(&self.weights);
        for words in [self.bounds.as_flattened(), &self.target_rows, &self.labels, weights] {
            at = at.next_multiple_of(rpipe_devices::ALIGN);
            bytes[at..][..size_of_val(words)].copy_from_slice(bytemuck::cast_slice(words));
            at += size_of_val(words);
        }
    }

    /// Its description, once that is in `region`.
    pub fn view(&self, region: Region, head_dim: usize) -> BatchView {
        BatchView::carve(&mut Carver::new(region), head_dim, self.tokens(), self.targets())
    }
}
