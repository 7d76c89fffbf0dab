//! The built-in rewards.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::{Map, Value};

use super::Question;
use super::fields::Fields;
use crate::error::excerpt;
use crate::{Columns, Error, Result, RewardRule};

/// A minus is a sign only where it follows no word or number, and commas part only thousands.
static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?:\B[-−]\$?)?(?:(?:[0-9]{1,3}(?:,[0-9]{3})+\b|[0-9]+)(?:\.[0-9]+)?|\B\.[0-9]+)")
        .expect("it is valid")
});

/// A [`RewardRule`], ready to use.
pub struct RuleScorer {
    rule: RewardRule,
    pattern: Option<Regex>,
}

impl RuleScorer {
    /// For a rule of a checked recipe.
    pub fn new(rule: &RewardRule) -> Self {
        let pattern = match rule {
            RewardRule::Regex(pattern) => {
                Some(Regex::new(pattern).expect("the recipe was checked"))
            }
            _ => None,
        };
        Self { rule: rule.clone(), pattern }
    }

    /// Whether `answer` earns the reward, for the row of a [`Question`].
    pub fn holds(&self, answer: &str, row: &Map<String, Value>) -> Result<bool> {
        let said = without_reasoning(answer);
        Ok(match &self.rule {
            RewardRule::Number(column) => last_number(said) == Some(expected_number(column, row)?),
            RewardRule::ExactMatch(column) => said == without_reasoning(&expected(column, row)?),
            RewardRule::Regex(_) => self.pattern.as_ref().is_some_and(|it| it.is_match(answer)),
        })
    }

    /// Refuses a row that `rule` cannot score.
    pub(super) fn check(rule: &RewardRule, row: &Map<String, Value>) -> Result<()> {
        match rule {
            RewardRule::Number(column) => expected_number(column, row).map(drop),
            RewardRule::ExactMatch(column) => expected(column, row).map(drop),
            RewardRule::Regex(_) => Ok(()),
        }
    }
}

fn without_reasoning(text: &str) -> &str {
    ["</think>", "<channel|>"]
        .iter()
        .fold(text, |text, end| text.rsplit(end).next().unwrap_or(text))
        .trim()
}

fn last_number(text: &str) -> Option<f64> {
    NUMBER.find_iter(text).last()?.as_str().replace([',', '$'], "").replace('−', "-").parse().ok()
}

fn expected(column: &Option<String>, row: &Map<String, Value>) -> Result<String> {
    let columns = Columns::default();
    let fields = Fields::new(row, &columns);
    let name = column.as_deref().unwrap_or(Question::EXPECTED);
    // A row's own completion has made way for the model's.
    let own = || (name == "completion").then(|| row.get(Question::EXPECTED)).flatten();
    match fields.find(name).or_else(own) {
        Some(Value::String(text)) if !text.trim().is_empty() => Ok(text.clone()),
        Some(Value::Number(number)) => Ok(number
            .as_f64()
            .filter(|_| number.is_f64())
            .map_or_else(|| number.to_string(), |it| it.to_string())),
        Some(Value::Bool(flag)) => Ok(flag.to_string()),
        _ => {
            let lacking = column
                .as_ref()
                .map_or("answer".into(), |name| format!("text or number in {name:?}"));
            Err(Error::new(
                format!(
                    "the row has no {lacking} for a reward to compare with; its fields are {}",
                    excerpt(format!("{:?}", fields.names()))
                ),
                "fill it in, or name the field that has it as the column of one of the [[rewards]]",
            ))
        }
    }
}

fn expected_number(column: &Option<String>, row: &Map<String, Value>) -> Result<f64> {
    let text = expected(column, row)?;
    last_number(without_reasoning(&text)).ok_or_else(|| {
        let problem = format!("the expected answer has no number: {}", excerpt(&text));
        Error::new(problem, "correct the row, or give the reward another kind or column")
    })
}

#[cfg(test)]
mod tests {
    use super::last_number;

    #[test]
    fn numbers_are_read_as_people_write_them() {
        for (text, number) in [
            ("48/2 = 24 clips.\n#### 72", 72.0),
            ("It costs $1,200.50.", 1200.5),
            ("so 3,4", 4.0),
            ("1,2345", 2345.0),
            ("pages 10-12", 12.0),
            ("it is -7.", -7.0),
            ("a loss of -$5", -5.0),
            ("about .5", 0.5),
            ("the end.5", 5.0),
        ] {
            assert_eq!(last_number(text), Some(number), "{text}");
        }
        assert_eq!(last_number("none"), None);
    }
}
