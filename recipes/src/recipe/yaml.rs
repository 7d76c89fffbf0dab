//! A recipe in YAML, such as Axolotl's, LLaMA-Factory's or TRL's, is answered with rpipe's keys.

use std::path::Path;

use yaml_rust2::Event;
use yaml_rust2::parser::Parser;

use super::sections::{self, KnownKey};
use super::unknown;
use crate::error::excerpt;
use crate::{Error, printable, text};

/// The error for a file that is not TOML, if it is a YAML map with a key that is known here.
pub(super) fn refusal(file: &Path) -> Option<Error> {
    // A pipe cannot be read again.
    let keys = keys(&text::read(Some(file).filter(|it| it.is_file())?, "").ok()?)?;
    let mut answered = String::new();
    let mut others = Vec::new();
    for key in keys {
        let known = KnownKey::find(&key).or_else(|| unknown::counterpart(&key));
        match known.map(|it| it.full()).or(unknown::needless(&key).map(String::from)) {
            Some(answer) => answered += &format!("\n  {key}: {answer}"),
            None => others.push(printable(&excerpt(key))),
        }
    }
    if !others.is_empty() && !answered.is_empty() {
        answered += &format!("\n  these have no counterpart by name: {}", others.join(", "));
    }
    let shown = printable(&file.display().to_string());
    let problem =
        format!("{shown} is YAML, and a recipe is written in TOML. Here its keys are:{answered}");
    let help = "run rpipe init, and carry the values over to its recipe.toml";
    (!answered.is_empty()).then(|| Error::of_lines(problem, help))
}

/// The keys at the top of a document. Those in a map that is named as one of rpipe's sections are given in full.
/// Aliases are not expanded, so a small file stays small.
fn keys(yaml: &str) -> Option<Vec<String>> {
    /// A map or a list that has not ended.
    struct OpenNode {
        is_map: bool,
        /// What its keys start with, if they are wanted.
        prefix: Option<String>,
        /// The key whose value comes next.
        key: Option<String>,
    }
    let mut parser = Parser::new_from_str(yaml);
    let mut open = Vec::<OpenNode>::new();
    let mut keys = Vec::new();
    loop {
        let (event, _) = parser.next_token().ok()?;
        let (scalar, opens_map) = match event {
            Event::StreamEnd => return Some(keys),
            Event::MappingEnd | Event::SequenceEnd => {
                open.pop();
                continue;
            }
            Event::Scalar(text, ..) => (text, None),
            Event::Alias(_) => (String::new(), None),
            Event::MappingStart(..) => (String::new(), Some(true)),
            Event::SequenceStart(..) => (String::new(), Some(false)),
            _ => continue,
        };
        let mut prefix = open.is_empty().then(String::new);
        if let Some(parent) = open.last_mut().filter(|it| it.is_map) {
            match (parent.key.take(), &parent.prefix) {
                (None, _) => parent.key = Some(scalar),
                (Some(key), Some(_))
                    if opens_map == Some(true) && sections::names().contains(&&*key) =>
                {
                    prefix = Some(format!("{key}."));
                }
                (Some(key), Some(front)) => keys.push(format!("{front}{key}")),
                (Some(_), None) => {}
            }
        }
        open.extend(opens_map.map(|is_map| OpenNode { is_map, prefix, key: None }));
    }
}
