//! A job in a temporary folder, on a model whose tokenizer has one token for each character.

use std::fs;
use std::path::PathBuf;

use rpipe_recipes::hub::Hub;
use rpipe_recipes::{
    Dataset, Error, Example, Limits, Loader, Origin, Recipe, Result, Source, TokenCache,
};
use serde_json::{Value, json};

pub const CONTROL: [&str; 6] = ["<bos>", "<eos>", "<turn>", "<end>", "<call>", "<stop>"];
pub const LIMITS: Limits = Limits { vocab_size: 128, context_length: 4096 };

/// Headers, an end-of-turn token that is not EOS, and white space after it.
pub const TEMPLATE: &str = "{{ bos_token }}{% for m in messages %}\
    <turn>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}\
    {% if add_generation_prompt %}<turn>assistant\n{% endif %}";

fn vocabulary() -> Vec<String> {
    let characters = (' '..='~').chain("\né▁Ġ".chars()).map(String::from);
    let merged = ["ĠĠ", "▁a"].map(String::from);
    CONTROL.map(String::from).into_iter().chain(characters).chain(merged).collect()
}

pub fn tokenizer() -> Value {
    let ids = vocabulary().into_iter().enumerate().map(|(id, token)| (token, json!(id)));
    let added = CONTROL.iter().enumerate().map(|(id, content)| {
        json!({ "id": id, "content": content, "special": true, "normalized": false,
                "single_word": false, "lstrip": false, "rstrip": false })
    });
    let piece = |kind: &str, id: &str| json!({ kind: { "id": id, "type_id": 0 } });
    json!({
        "version": "1.0",
        "added_tokens": added.collect::<Value>(),
        // Settings that a saved tokenizer can carry, and that training must not obey.
        "truncation": { "max_length": 4, "stride": 0, "strategy": "LongestFirst" },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [piece("SpecialToken", "<bos>"), piece("Sequence", "A")],
            "pair": [piece("Sequence", "A"), piece("Sequence", "B")],
            "special_tokens": { "<bos>": { "id": "<bos>", "ids": [0], "tokens": ["<bos>"] } },
        },
        "model": { "type": "BPE", "vocab": ids.collect::<Value>(), "merges": ["Ġ Ġ", "▁ a"] },
    })
}

pub struct Job {
    folder: tempfile::TempDir,
}

impl Job {
    /// A model with no tokenizer, and a recipe with only the required keys.
    pub fn bare() -> Self {
        let job = Self { folder: tempfile::tempdir().unwrap() };
        job.write("model/config.json", r#"{"model_type": "llama"}"#);
        job.write("job.toml", "[model]\npath = \"model\"\n[data]\ntrain = \"rows.jsonl\"\n");
        job
    }

    /// A model with a tokenizer, whose pad token is its EOS, and no template.
    pub fn base() -> Self {
        let job = Self::bare();
        job.write("model/tokenizer.json", tokenizer().to_string());
        job.configure(json!({}));
        job
    }

    pub fn with_template(template: &str) -> Self {
        let job = Self::base();
        job.write("model/chat_template.jinja", template);
        job
    }

    /// Writes `tokenizer_config.json`: the special tokens, and `extra`.
    pub fn configure(&self, mut extra: Value) {
        extra["bos_token"] = json!({ "content": "<bos>" });
        extra["eos_token"] = json!("<eos>");
        extra["pad_token"] = json!("<eos>");
        self.write("model/tokenizer_config.json", extra.to_string());
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn recipe(&self, overrides: &[&str]) -> Result<Recipe> {
        let overrides: Vec<String> = overrides.iter().map(|o| o.to_string()).collect();
        Recipe::load(self.path("job.toml"), &overrides)
    }

    /// Loads whatever `rows.jsonl` holds.
    pub fn load(&self, overrides: &[&str]) -> Result<Dataset> {
        self.load_by(&self.loader(), overrides)
    }

    pub fn loader(&self) -> Loader {
        let cache = TokenCache { folder: Some(self.path("cache")), ..TokenCache::from_env() };
        let home = self.path("home").display().to_string();
        let hub = Hub::from_variables(|name| (name == "HOME").then(|| home.clone()));
        Loader {
            cache,
            hub: Hub { offline: true, ..hub },
            reads_past_bad_rows: false,
            keeps_questions: false,
        }
    }

    pub fn load_by(&self, loader: &Loader, overrides: &[&str]) -> Result<Dataset> {
        loader.load(&self.recipe(overrides)?, &self.path("model"), LIMITS, |_| ())
    }

    pub fn dataset(&self, rows: &[Value], overrides: &[&str]) -> Result<Dataset> {
        self.write("rows.jsonl", rows.iter().map(|row| format!("{row}\n")).collect::<String>());
        self.load(overrides)
    }

    /// The one row's example, as `shown` writes it.
    pub fn show(&self, row: Value, overrides: &[&str]) -> String {
        let dataset = self.dataset(&[row], overrides).unwrap();
        assert_eq!(dataset.examples().len(), 1);
        shown(&all(&dataset)[0])
    }
}

pub fn all(dataset: &Dataset) -> Vec<Example> {
    dataset.examples().collect()
}

/// An example's text, with each run of targets in «guillemets».
pub fn shown(example: &Example) -> String {
    assert_eq!(example.input_ids.len(), example.labels.len());
    let vocabulary = vocabulary();
    let tokens = example.input_ids.iter().zip(&example.labels).map(|(&id, &label)| {
        assert!(label.is_none_or(|label| label == id));
        let token = &vocabulary[id as usize];
        if label.is_some() { format!("«{token}»") } else { token.clone() }
    });
    tokens.collect::<String>().replace("»«", "")
}

/// A chat whose turns go user, assistant, user and so on.
pub fn chat(turns: &[&str]) -> Value {
    let roles = ["user", "assistant"].into_iter().cycle();
    let messages = roles.zip(turns).map(|(role, text)| json!({ "role": role, "content": text }));
    json!({ "messages": messages.collect::<Value>() })
}

#[track_caller]
pub fn refused<T: std::fmt::Debug>(result: Result<T>, problem: &str, help: &str) -> Error {
    let error = result.expect_err(problem);
    assert!(error.to_string().contains(problem), "no {problem:?} in {error:?}");
    assert!(error.help.contains(help) && !error.help.is_empty(), "no {help:?} in {error:?}");
    error
}

#[track_caller]
pub fn warned(dataset: &Dataset, problems: &[&str]) {
    let warnings = dataset.warnings();
    assert_eq!(warnings.len(), problems.len(), "{warnings:#?}");
    for (warning, problem) in warnings.iter().zip(problems) {
        assert!(warning.problem.contains(problem), "no {problem:?} in {warning:?}");
    }
}

/// Copies of `text`, each with one piece of it cut out or replaced; the same ones on every run.
pub fn damaged(text: &str, count: usize) -> impl Iterator<Item = Vec<u8>> {
    const SPLICES: [&[u8]; 14] = [
        b"",
        b"\"",
        b"[",
        b"{}",
        b"[]",
        b"null",
        b"-1",
        b"0",
        b"1e999",
        b"99999999999",
        b"\n",
        b"\xFF",
        "é".as_bytes(),
        "\u{FDD0}1\u{FDD1}".as_bytes(),
    ];
    let mut state = 1u64;
    let mut below = move |limit: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
        (state >> 33) as usize % limit
    };
    (0..count).map(move |_| {
        let start = below(text.len());
        let end = text.len().min(start + below(4));
        let bytes = text.as_bytes();
        [&bytes[..start], SPLICES[below(SPLICES.len())], &bytes[end..]].concat()
    })
}

/// A path with no keys of its own.
pub fn one_source(path: PathBuf) -> Vec<Source> {
    let origin = Origin::Path(path);
    vec![Source { origin, subset: None, split: None, columns: None, max_rows: None, repeat: 1 }]
}

/// Each example, as `shown` writes it.
pub fn texts(dataset: &Dataset) -> Vec<String> {
    dataset.examples().map(|example| shown(&example)).collect()
}
