//! Scoring answers: by built-in rules, by the user's `command`, or by closures.

mod command;
mod completion;

use std::fmt;
use std::sync::{Mutex, PoisonError};

use rpipe_recipes::{Reward, RewardRule, RewardSource, RuleScorer};

use self::command::RunningCommand;
use crate::error::{Error, Result};
pub use completion::Completion;

/// Why a reward function has failed.
pub type RewardError = Box<dyn std::error::Error + Send + Sync>;

pub(crate) type RewardFunction =
    Box<dyn FnMut(&[Completion]) -> std::result::Result<Vec<f64>, RewardError> + Send>;

enum Scorer {
    Rule(RuleScorer),
    Command(RunningCommand),
    /// The lock is never contended. It lets a run be shared between threads.
    Function(Mutex<RewardFunction>),
}

struct RewardTerm {
    name: String,
    weight: f64,
    scorer: Scorer,
}

/// The terms of a reward.
#[derive(Default)]
pub(crate) struct Rewards(Vec<RewardTerm>);

/// What some answers have earned.
pub(crate) struct Scores {
    /// Each answer's weighted sum.
    pub totals: Vec<f64>,
    /// Each term's name and its mean, before its weight.
    pub means: Vec<(String, f64)>,
}

impl Rewards {
    /// Adds a recipe's, and starts their commands. The user must have named that recipe.
    pub fn start(&mut self, rewards: &[Reward]) -> Result<()> {
        for reward in rewards {
            let scorer = match &reward.source {
                RewardSource::Rule(rule) => Scorer::Rule(RuleScorer::new(rule)),
                RewardSource::Command(command) => Scorer::Command(RunningCommand::start(command)?),
            };
            self.add(reward.name(), reward.weight, scorer);
        }
        Ok(())
    }

    /// The same for `eval --generate`, which has a default.
    pub fn for_evaluation(rewards: &[Reward]) -> Result<Self> {
        let usual =
            [Reward { source: RewardSource::Rule(RewardRule::ExactMatch(None)), weight: 1.0 }];
        let mut all = Self::default();
        all.start(if rewards.is_empty() { &usual } else { rewards })?;
        Ok(all)
    }

    pub fn add_function(&mut self, weight: f64, function: RewardFunction) {
        self.add("function".into(), weight, Scorer::Function(Mutex::new(function)));
    }

    /// All that can be recorded of an app's functions.
    pub fn function_weights(&self) -> Vec<f64> {
        let functions = self.0.iter().filter(|term| matches!(term.scorer, Scorer::Function(_)));
        functions.map(|term| term.weight).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn add(&mut self, name: String, weight: f64, scorer: Scorer) {
        let earlier = self.0.iter().filter(|term| term.name.starts_with(&name)).count();
        let name = if earlier == 0 { name } else { format!("{name}_{}", earlier + 1) };
        self.0.push(RewardTerm { name, weight, scorer });
    }

    pub fn score(&mut self, completions: &[Completion]) -> Result<Scores> {
        const MEND: &str = "mend the reward function";
        let mut all = Scores { totals: vec![0.0; completions.len()], means: Vec::new() };
        for RewardTerm { name, weight, scorer } in &mut self.0 {
            let scores: Vec<f64> = match scorer {
                Scorer::Rule(rule) => {
                    let score =
                        |it: &Completion| rule.holds(&it.answer.text, it.row).map(f64::from);
                    completions.iter().map(score).collect::<rpipe_recipes::Result<_>>()?
                }
                Scorer::Command(command) => command.score_all(completions)?,
                Scorer::Function(function) => function
                    .get_mut()
                    .unwrap_or_else(PoisonError::into_inner)(
                    completions
                )
                .map_err(|cause| {
                    Error::reward_failure(format!("the reward {name} failed: {cause}"), MEND)
                })?,
            };
            let is_sound = |score: &f64| ((*weight * score) as f32).is_finite();
            if scores.len() != completions.len() || !scores.iter().all(is_sound) {
                let problem =
                    format!("the reward {name} did not give a finite number for each answer");
                return Err(Error::reward_failure(problem, MEND));
            }
            all.totals.iter_mut().zip(&scores).for_each(|(total, score)| *total += *weight * score);
            all.means.push((name.clone(), scores.iter().sum::<f64>() / scores.len() as f64));
        }
        Ok(all)
    }
}

impl fmt::Debug for Rewards {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_list().entries(self.0.iter().map(|term| &term.name)).finish()
    }
}
