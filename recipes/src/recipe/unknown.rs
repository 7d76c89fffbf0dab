//! What to say about a key that does not exist.

use super::rewards;
use super::sections::{self, KnownKey};
use crate::error::excerpt;
use crate::toml_file::typos;
use crate::{Error, Result};

/// Other trainers' keys that have no counterpart, and why.
const NEEDLESS: &[(&[&str], &str)] = &[
    (
        &["gradient_accumulation_steps", "gradient_accumulation", "accumulation_steps"],
        "set train.batch_size to the examples per optimizer step; it is split to fit by itself",
    ),
    (
        &["packing", "sample_packing", "padding_free", "pad_to_sequence_len"],
        "remove it: examples are always laid end to end, with no padding",
    ),
    (&["gradient_checkpointing"], "remove it: recomputation is planned from hardware.vram"),
    (
        &["optim", "optimizer"],
        "remove it: the optimizer is AdamW; see train.betas and train.optimizer_state",
    ),
];

/// Refuses a key that does not exist.
pub(super) fn check(key: &str) -> Result<()> {
    if key == rewards::KEY || KnownKey::find(key).is_some() {
        return Ok(());
    }
    Err(Error::new(format!("unknown key {}", excerpt(key)), advice(key)))
}

fn advice(key: &str) -> String {
    let key = key.to_lowercase().replace('-', "_");
    let (section, name) = key.split_once('.').unwrap_or(("", &key));
    if let Some(why) = needless(name) {
        return why.into();
    }
    match meant(section, name) {
        Some(key) => {
            let KnownKey { section, name, .. } = key;
            format!("did you mean {}? It is written as `{name}` under [{section}]", key.full())
        }
        None if sections::names().contains(&section) => {
            let keys = KnownKey::all().filter(|key| key.section == section);
            let names = Vec::from_iter(keys.map(|key| key.name));
            format!("the keys of [{section}] are {}", names.join(", "))
        }
        None => sections_help(),
    }
}

/// What to do about another trainer's key that has no counterpart.
pub(super) fn needless(name: &str) -> Option<&'static str> {
    NEEDLESS.iter().find(|(names, _)| names.contains(&name)).map(|(_, why)| *why)
}

/// The key that is exactly another trainer's.
pub(super) fn counterpart(name: &str) -> Option<KnownKey> {
    KnownKey::all().find(|key| spellings(key).iter().any(|spelling| spelling == name))
}

fn spellings(key: &KnownKey) -> Vec<String> {
    let own = [key.name.into(), format!("{}_{}", key.section, key.name)];
    own.into_iter().chain(key.other_names.iter().map(|name| name.to_string())).collect()
}

pub(super) fn sections_help() -> String {
    format!("keys go under the sections [{}]", sections::names().join("], ["))
}

/// The key that the user most likely wanted.
fn meant(section: &str, name: &str) -> Option<KnownKey> {
    if section == "data" && ["path", "file", "files"].contains(&name) {
        return KnownKey::find("data.train");
    }
    if section == "output" && ["path", "folder"].contains(&name) {
        return KnownKey::find("output.dir");
    }
    let distance = |key: &KnownKey| spellings(key).iter().filter_map(|it| typos(name, it)).min();
    let near = KnownKey::all().filter_map(|key| Some((distance(&key)?, key)));
    near.min_by_key(|(typos, key)| (*typos, key.section != section)).map(|(_, key)| key)
}

#[cfg(test)]
mod tests {
    use toml::Value;

    use crate::Recipe;

    /// The keys in the manual's tables, each with its default if that is a value.
    fn documented() -> Vec<(String, Option<Value>)> {
        let page = std::fs::read_to_string("../docs/recipe.md").unwrap();
        let mut keys = Vec::new();
        for (section, rest) in page.split("\n## `[").filter_map(|it| it.split_once("]`\n")) {
            let rows = rest.split("\n## ").next().unwrap().lines();
            for (key, rest) in rows.filter_map(|it| it.strip_prefix("| `")?.split_once("` | ")) {
                let default = rest.strip_prefix('`').and_then(|it| it.split('`').next());
                keys.push((format!("{section}.{key}"), default.and_then(|it| it.parse().ok())));
            }
        }
        keys
    }

    #[test]
    fn the_manual_has_every_key_and_its_default() {
        let mut found = documented();
        let mut known = Vec::from_iter(super::KnownKey::all().map(|key| key.full()));
        found.sort_by(|a, b| a.0.cmp(&b.0));
        known.sort();
        assert_eq!(Vec::from_iter(found.iter().map(|it| it.0.as_str())), known);

        let least = [("model.path", "owner/name"), ("data.train", "random")];
        let least = least.map(|(key, value)| (key.to_string(), Value::from(value)));
        let defaults = found.into_iter().filter_map(|(key, default)| Some((key, default?)));
        let mut defaults = Vec::from_iter(defaults);
        let assert_same = |least: &[(String, Value)], stated: &[(String, Value)]| {
            let [found, expected] = [stated, &[]].map(|more| Recipe::of(&[least, more].concat()));
            assert_eq!(found.unwrap().to_toml(), expected.unwrap().to_toml());
        };
        for objective in ["dpo", "kto", "grpo"] {
            let own = Vec::from_iter(defaults.extract_if(.., |it| it.0.starts_with(objective)));
            let more = [("data.train", "rows.jsonl"), ("train.objective", objective)];
            assert!(own.len() > 1);
            assert_same(
                &[&least[..], &more.map(|(key, is)| (key.into(), is.into()))].concat(),
                &own,
            );
        }
        assert!(defaults.len() > 25);
        assert_same(&least, &defaults);
    }
}
