//! The data that the steps will bring.

use crate::batch;

/// What the planner is told of it.
#[derive(Clone, Debug)]
pub struct StepShape {
    /// The length of each row of some steps, which stand for all. None is empty.
    pub steps: Vec<Vec<usize>>,
    /// The share of their tokens that are loss tokens.
    pub loss_token_share: f64,
    /// The longest row of any step.
    pub longest_row: usize,
    /// Which row of the data that is, for a refusal that shorter rows would cure.
    pub about_longest_row: Option<String>,
    /// The text that the model will generate, if any.
    pub rollouts: Option<Rollouts>,
}

/// The text that a model generates at a time.
#[derive(Clone, Copy, Debug)]
pub struct Rollouts {
    /// How many texts. Those that memory cannot hold at once wait their turn.
    pub texts: usize,
    /// The most tokens of each, with its prompt's.
    pub length: usize,
    /// Whether they will also be scored on the weights that the run began with.
    pub keeps_reference: bool,
}

impl StepShape {
    /// The middle one, by tokens, of the steps that have the most rows.
    pub fn typical(&self) -> &[usize] {
        let rows = self.steps.iter().map(Vec::len).max();
        let mut full: Vec<_> = self.steps.iter().filter(|step| Some(step.len()) == rows).collect();
        full.sort_by_key(|step| step.iter().sum::<usize>());
        full.get(full.len() / 2).map_or(&[], |step| step)
    }

    /// The same, with no row longer than `length`.
    pub(crate) fn cut_to(&self, length: usize) -> Self {
        let cut = |step: &Vec<usize>| step.iter().map(|row| length.min(*row)).collect();
        Self {
            steps: self.steps.iter().map(cut).collect(),
            longest_row: length,
            about_longest_row: None,
            rollouts: self.rollouts.map(|it| Rollouts { length: it.length.min(length), ..it }),
            ..*self
        }
    }

    /// The length of the row that the average token of a typical step is in.
    pub(crate) fn row_length(&self) -> f64 {
        batch::mean_length(self.typical())
    }
}
