//! `[model]`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::recipe::key::{Key, list, set, set_some, table, text};
use crate::recipe::values::{ChatTemplate, Method, ModelPath, Quantize, Weights};
use crate::toml_file::Setting;
use crate::{Result, hub_names};

/// Variables that the renderer sets, and that `template_args` therefore cannot.
const RESERVED_ARGS: [&str; 2] = ["messages", "add_generation_prompt"];

/// The `[model]` section.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelSection {
    /// A local folder or a hub name.
    pub path: ModelPath,
    /// The same as the user wrote it. Files that are made to be shared have this.
    pub written_path: String,
    /// The hub branch, tag or commit.
    pub revision: String,
    /// The template that turns chats into text.
    pub chat_template: ChatTemplate,
    /// Extra variables for the template.
    pub template_args: toml::Table,
    /// Those of them that the user has just written, which the template must read. A run's saved
    /// recipe and an adapter may bring others.
    pub written_args: Vec<String>,
    /// The day that the template sees as today. It is part of the recipe so that a rerun keeps it.
    pub template_date: Option<jiff::civil::Date>,
    /// The token that ends a turn or a text, in place of the tokenizer's EOS.
    pub eos_token: Option<String>,
    /// Tokens that the tokenizer gains unless it has them, and whose rows are trained.
    pub add_tokens: Vec<String>,
    /// What the frozen projections are packed in.
    pub quantize: Quantize,
    /// Where the frozen weights come from.
    pub weights: Weights,
}

impl ModelSection {
    /// The template's date, or its default.
    pub fn template_date(&self) -> jiff::civil::Date {
        self.template_date.unwrap_or_else(|| jiff::ZonedDateTime::now().date())
    }
}

impl Default for ModelSection {
    fn default() -> Self {
        Self {
            path: ModelPath::Folder(PathBuf::new()),
            written_path: String::new(),
            revision: "main".into(),
            chat_template: ChatTemplate::Model,
            template_args: toml::Table::new(),
            written_args: Vec::new(),
            template_date: None,
            eos_token: None,
            add_tokens: Vec::new(),
            quantize: Quantize::None,
            weights: Weights::Checkpoint,
        }
    }
}

pub(super) const KEYS: &[Key<ModelSection>] = &[
    Key {
        name: "path",
        other_names: &[
            "model",
            "name",
            "base_model",
            "model_name",
            "model_id",
            "model_name_or_path",
        ],
        read: |model, setting| {
            model.written_path = setting.text()?;
            set(&mut model.path, model_path(setting))
        },
        write: |model| text(&model.path),
        if_missing: Some(
            "under [model], set path to a hub name such as \"Qwen/Qwen3-0.6B\", or to a folder",
        ),
        may_change_on_resume: true,
        ..Key::PLAIN
    },
    Key {
        name: "revision",
        other_names: &["model_revision", "revision_of_model"],
        read: |model, setting| set(&mut model.revision, revision(setting, &model.path)),
        write: |model| text(&model.revision),
        may_change_on_resume: true,
        ..Key::PLAIN
    },
    Key {
        name: "chat_template",
        other_names: &["template", "chat_template_path", "chat_template_jinja"],
        read: |model, setting| set(&mut model.chat_template, chat_template(setting)),
        write: |model| match &model.chat_template {
            ChatTemplate::Model | ChatTemplate::Adapter(_) => None,
            ChatTemplate::File(file) => text(file.display()),
            ChatTemplate::ChatMl => text("chatml"),
            ChatTemplate::None => text("none"),
        },
        may_change_on_resume: true,
        ..Key::PLAIN
    },
    Key {
        name: "template_args",
        other_names: &["chat_template_kwargs", "enable_thinking"],
        read: |model, setting| {
            let args = template_args(setting)?;
            model.written_args = args.keys().cloned().collect();
            model.template_args = args;
            Ok(())
        },
        write: |model| table(model.template_args.clone()),
        is_table: true,
        may_change_on_resume: true,
        ..Key::PLAIN
    },
    Key {
        name: "template_date",
        read: |model, setting| set_some(&mut model.template_date, date(setting)),
        write: |model| text(model.template_date()),
        ..Key::PLAIN
    },
    Key {
        name: "eos_token",
        read: |model, setting| set_some(&mut model.eos_token, setting.text()),
        write: |model| model.eos_token.as_ref().and_then(text),
        ..Key::PLAIN
    },
    Key {
        name: "add_tokens",
        other_names: &["tokens", "new_tokens", "add_special_tokens", "new_special_tokens"],
        read: |model, setting| set(&mut model.add_tokens, tokens(setting)),
        write: |model| list(&model.add_tokens).filter(|_| !model.add_tokens.is_empty()),
        ..Key::PLAIN
    },
    Key {
        name: "quantize",
        other_names: &["load_in_4bit", "load_in_8bit", "quantization", "quantization_bit"],
        read: |model, setting| set(&mut model.quantize, setting.choice()),
        write: |model| text(model.quantize),
        check: |model, setting, job| {
            if model.quantize != Quantize::None && job.method == Method::Full {
                return Err(setting.error(
                    "is for frozen weights, and a full fine-tune has none",
                    "remove it, or set train.method to \"lora\"",
                ));
            }
            Ok(())
        },
        ..Key::PLAIN
    },
    Key {
        name: "weights",
        read: |model, setting| set(&mut model.weights, setting.choice()),
        write: |model| text(model.weights),
        ..Key::PLAIN
    },
];

fn model_path(setting: &Setting) -> Result<ModelPath> {
    let name = setting.text()?;
    let folder = setting.path()?;
    // The hub's code refuses GGUF by name, in all its forms.
    if folder.is_dir() || folder.is_file() && name.ends_with(".gguf") {
        return Ok(ModelPath::Folder(folder));
    }
    if folder.exists() {
        return Err(setting.error("is a file", "give the folder that holds config.json"));
    }
    // `models/typo` has the form of a hub name, but beside a `models` folder it is a path.
    if hub_names::is_name(&name) && !folder.parent().is_some_and(Path::is_dir) {
        return Ok(ModelPath::Hub(name));
    }
    Err(setting.error(
        &format!("names the folder {}, which does not exist", folder.display()),
        "correct the path, or give a hub name as \"owner/name\", where no local folder is called \
         owner",
    ))
}

fn revision(setting: &Setting, path: &ModelPath) -> Result<String> {
    let revision = setting.text()?;
    if !hub_names::is_revision(&revision) {
        return Err(setting.expected("a branch, a tag or a commit"));
    }
    if revision != "main" && matches!(path, ModelPath::Folder(_)) {
        let fault = "has no meaning, as model.path is a local folder";
        return Err(setting.error(fault, "remove model.revision"));
    }
    Ok(revision)
}

fn chat_template(setting: &Setting) -> Result<ChatTemplate> {
    Ok(match &*setting.text()? {
        "none" => ChatTemplate::None,
        "chatml" if !setting.path()?.is_file() => ChatTemplate::ChatMl,
        _ => ChatTemplate::File(setting.path()?),
    })
}

fn template_args(setting: &Setting) -> Result<toml::Table> {
    let args = setting.table()?;
    if let Some(name) = RESERVED_ARGS.into_iter().find(|name| args.contains_key(*name)) {
        return Err(setting.error("sets a variable that rpipe owns", format!("remove {name}")));
    }
    Ok(args.clone())
}

fn tokens(setting: &Setting) -> Result<Vec<String>> {
    let spelling = |item: &toml::Value| item.as_str().filter(|it| !it.is_empty()).map(String::from);
    let tokens = setting.value.as_array().and_then(|items| items.iter().map(spelling).collect());
    let is_distinct = |all: &Vec<String>| BTreeSet::from_iter(all).len() == all.len();
    tokens
        .filter(is_distinct)
        .ok_or_else(|| setting.expected(r#"a list of distinct tokens, such as ["<|plan|>"]"#))
}

fn date(setting: &Setting) -> Result<jiff::civil::Date> {
    let text = setting.value.as_str().map_or_else(|| setting.value.to_string(), String::from);
    text.parse().map_err(|_| setting.expected("a date such as \"2025-01-31\""))
}
