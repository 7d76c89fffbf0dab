//! `[[rewards]]`: what an answer is scored by.

use std::collections::BTreeMap;
use std::path::PathBuf;

use toml::{Table, Value};

use super::key::{number, whole};
use super::values::RewardKind;
use crate::Result;
use crate::toml_file::{Lookup, Setting, closest};

pub(super) const KEY: &str = "rewards";
const OF_COMMAND: [&str; 3] = ["command", "folder", "timeout"];
const USUAL_TIMEOUT: u64 = 60;

/// One term of an answer's reward.
#[derive(Clone, Debug, PartialEq)]
pub struct Reward {
    /// What gives the score.
    pub source: RewardSource,
    /// What that is multiplied by.
    pub weight: f64,
}

/// What gives a score.
#[derive(Clone, Debug, PartialEq)]
pub enum RewardSource {
    /// rpipe itself.
    Rule(RewardRule),
    /// The user's program.
    Command(RewardCommand),
}

/// A built-in reward, which is 1 or 0.
#[derive(Clone, Debug, PartialEq)]
pub enum RewardRule {
    /// Of the text in this column, or else of the row's own answer.
    Number(Option<String>),
    /// Likewise.
    ExactMatch(Option<String>),
    /// With a valid pattern.
    Regex(String),
}

/// A program that scores answers.
#[derive(Clone, Debug, PartialEq)]
pub struct RewardCommand {
    /// The program, and then its arguments.
    pub words: Vec<String>,
    /// Where it runs.
    pub folder: PathBuf,
    /// The seconds that it has for each answer.
    pub timeout: u64,
}

struct RewardKeys(BTreeMap<String, Setting>);

impl Lookup for RewardKeys {
    fn get(&self, key: &str) -> Option<&Setting> {
        self.0.get(key)
    }
}

impl Reward {
    pub(super) fn list(setting: &Setting) -> Result<Vec<Self>> {
        setting.each(Self::read)
    }

    fn read(setting: &Setting) -> Result<Self> {
        let inner = |(name, value): (&String, &Value)| (name.clone(), setting.inner(name, value));
        let keys = RewardKeys(setting.table()?.iter().map(inner).collect());
        let column = || keys.optional("column", Setting::text);
        let (source, own): (_, &[&str]) = match (
            keys.optional("kind", Setting::choice)?,
            keys.get("command"),
        ) {
            (Some(RewardKind::Number), None) => {
                (RewardSource::Rule(RewardRule::Number(column()?)), &["kind", "column"])
            }
            (Some(RewardKind::ExactMatch), None) => {
                (RewardSource::Rule(RewardRule::ExactMatch(column()?)), &["kind", "column"])
            }
            (Some(RewardKind::Regex), None) => {
                let missing = || setting.error("has no pattern", "add one, in 'single quotes'");
                let pattern = keys.optional("pattern", pattern)?.ok_or_else(missing)?;
                (RewardSource::Rule(RewardRule::Regex(pattern)), &["kind", "pattern"])
            }
            (None, Some(command)) => {
                (RewardSource::Command(RewardCommand::read(command, &keys)?), &OF_COMMAND)
            }
            _ => {
                let help =
                    r#"give it either a kind ("number", "exact_match" or "regex") or a command"#;
                return Err(setting.error("is no reward", help));
            }
        };
        let known = [own, &["weight"]].concat();
        if let Some((name, unknown)) =
            keys.0.iter().find(|(name, _)| !known.contains(&name.as_str()))
        {
            let help = match closest(name, &known) {
                Some(right) => format!("did you mean {right}?"),
                None => format!("its keys are {}", known.join(", ")),
            };
            return Err(unknown.error("is not a key of this reward", help));
        }
        let weight =
            keys.or("weight", 1.0, |it| it.number("a number", |x| (x as f32).is_finite()))?;
        Ok(Self { source, weight })
    }

    /// Its keys, as a saved recipe has them.
    pub(super) fn to_toml(&self) -> Table {
        let text = |text: &String| Some(Value::from(text.as_str()));
        let mut keys = match &self.source {
            RewardSource::Rule(rule) => {
                let (key, value) = match rule {
                    RewardRule::Number(column) | RewardRule::ExactMatch(column) => {
                        ("column", column.as_ref())
                    }
                    RewardRule::Regex(pattern) => ("pattern", Some(pattern)),
                };
                vec![("kind", text(&self.name())), (key, value.and_then(text))]
            }
            RewardSource::Command(RewardCommand { words, folder, timeout }) => vec![
                ("command", Some(words.clone().into())),
                ("folder", text(&folder.display().to_string())),
                ("timeout", whole(*timeout)),
            ],
        };
        keys.push(("weight", number(self.weight)));
        keys.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect()
    }

    /// The same without those that may change on resume, as a command that failed must be mended.
    pub(super) fn lasting_keys(&self) -> Table {
        let mut keys = self.to_toml();
        keys.retain(|key, _| !OF_COMMAND.contains(&key));
        keys
    }

    /// Its kind, or `command`.
    pub fn name(&self) -> String {
        match &self.source {
            RewardSource::Rule(RewardRule::Number(_)) => RewardKind::Number.to_string(),
            RewardSource::Rule(RewardRule::ExactMatch(_)) => RewardKind::ExactMatch.to_string(),
            RewardSource::Rule(RewardRule::Regex(_)) => RewardKind::Regex.to_string(),
            RewardSource::Command(_) => "command".into(),
        }
    }
}

impl RewardCommand {
    fn read(command: &Setting, keys: &RewardKeys) -> Result<Self> {
        if !command.value.is_array() {
            return Err(
                command.expected(r#"a list such as ["python3", "score.py"]; no shell splits it"#)
            );
        }
        Ok(Self {
            words: command.list()?,
            folder: keys.or("folder", command.base.clone(), Setting::path)?,
            timeout: keys.or("timeout", USUAL_TIMEOUT, |it| it.whole(1..=86_400))?,
        })
    }
}

fn pattern(setting: &Setting) -> Result<String> {
    let pattern = setting.text()?;
    if let Err(cause) = regex::Regex::new(&pattern) {
        let cause = cause.to_string();
        let fault = format!("is not a pattern ({})", cause.lines().last().unwrap_or_default());
        return Err(setting.error(
            &fault,
            "write it as for Python's re, with no look-around and no back-references",
        ));
    }
    Ok(pattern)
}
