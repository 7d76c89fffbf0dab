//! The files that are saved beside trained weights: the tokenizer's, the template, and the configs,
//! each changed to say what the run used.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Map, Value, json};

use crate::chat::{PROCESSOR_TEMPLATE, Sources};
use crate::tokenizer::{CONFIG, MODEL_CONFIG, RESTORE, SPECIAL_TOKENS, Tokenizer, read_object};
use crate::{ChatTemplate, Error, ModelSection, Result, model_config, tokenizer};

pub(crate) const GENERATION_CONFIG: &str = "generation_config.json";
pub(crate) const EOS_ID: &str = "eos_token_id";
/// The settings of a multimodal model's processor.
pub(crate) const PROCESSOR_FILES: [&str; 3] =
    ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"];

/// A file to write beside the trained weights.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SavedFile {
    /// A plain name, with no folder.
    pub name: String,
    /// Its bytes.
    pub contents: Vec<u8>,
}

impl SavedFile {
    pub(crate) fn json(name: &str, fields: Map<String, Value>) -> Self {
        Self { name: name.into(), contents: format!("{:#}\n", Value::Object(fields)).into_bytes() }
    }

    /// Those of these files that the folder has.
    fn copies<'a>(folder: &Path, names: impl IntoIterator<Item = &'a str>) -> Result<Vec<Self>> {
        let read = |name: &str| {
            let path = folder.join(name);
            let contents = std::fs::read(&path)
                .map_err(|cause| Error::unreadable(&path, &cause, RESTORE).caused_by(&cause))?;
            Ok(Self { name: name.into(), contents })
        };
        names.into_iter().filter(|name| folder.join(name).exists()).map(read).collect()
    }
}

/// The folder's tokenizer files, with `templates` in place of the model's own. They gain a `model`'s tokens. With
/// its `eos_token` there is a generation config too, as an adapter's base does not stop at that token.
pub(crate) fn tokenizer_files(
    folder: &Path,
    templates: Option<&Sources>,
    model: Option<&ModelSection>,
) -> Result<Vec<SavedFile>> {
    let mut files =
        SavedFile::copies(folder, tokenizer::FILES.into_iter().filter(|&n| n != CONFIG))?;
    let mut config = read_object(folder, CONFIG)?;
    config.shift_remove("chat_template");
    if folder.join(tokenizer::MAIN).is_file() {
        tokenizer::pin_class(&mut config, &read_object(folder, MODEL_CONFIG)?);
    }
    match templates {
        Some(Sources { default, tool_use: Some(tool_use), .. }) => {
            let list = json!([
                { "name": "default", "template": default },
                { "name": "tool_use", "template": tool_use },
            ]);
            config.insert("chat_template".into(), list);
        }
        Some(Sources { default, .. }) => {
            let contents = default.clone().into_bytes();
            files.push(SavedFile { name: "chat_template.jinja".into(), contents });
        }
        None => {}
    }
    if let Some(model) = model.filter(|it| !it.add_tokens.is_empty()) {
        list_added_tokens(model, folder, &mut files, &mut config)?;
    }
    if let Some(model) = model
        && let Some(spelling) = model.eos_token.as_deref()
    {
        config.insert("eos_token".into(), spelling.into());
        if let Some(file) = files.iter_mut().find(|file| file.name == SPECIAL_TOKENS) {
            let mut tokens = read_object(folder, SPECIAL_TOKENS)?;
            tokens.insert("eos_token".into(), spelling.into());
            *file = SavedFile::json(SPECIAL_TOKENS, tokens);
        }
        files.push(generation_config(
            folder,
            Tokenizer::for_model(model, folder)?.id_of_eos(spelling)?,
        )?);
    }
    if !config.is_empty() {
        files.push(SavedFile::json(CONFIG, config));
    }
    Ok(files)
}

/// Writes all added tokens into `tokenizer.json`, which numbers them by their order, and into any list that
/// its `config` has.
fn list_added_tokens(
    model: &ModelSection,
    folder: &Path,
    files: &mut [SavedFile],
    config: &mut Map<String, Value>,
) -> Result<()> {
    let added =
        BTreeMap::from_iter(Tokenizer::for_model(model, folder)?.inner.get_added_tokens_decoder());
    if let Some(listed) = config.get_mut("added_tokens_decoder") {
        *listed = json!(added);
    }
    let numbered = |(id, token)| {
        let mut token = json!(token);
        token["id"] = json!(id);
        token
    };
    let mut main = read_object(folder, tokenizer::MAIN)?;
    main.insert("added_tokens".into(), added.iter().map(numbered).collect());
    if let Some(file) = files.iter_mut().find(|file| file.name == tokenizer::MAIN) {
        *file = SavedFile::json(tokenizer::MAIN, main);
    }
    Ok(())
}

/// The ids of `model.add_tokens` for the model in `folder`.
pub fn added_token_ids(model: &ModelSection, folder: &Path) -> Result<Vec<u32>> {
    let tokenizer = Tokenizer::for_model(model, folder)?;
    Ok(model.add_tokens.iter().filter_map(|it| tokenizer.inner.token_to_id(it)).collect())
}

/// How the tokenizer in `folder` spells those of `ids` that it has. The model's config is in `model_folder`.
pub fn token_spellings(folder: &Path, model_folder: &Path, ids: &[u32]) -> Result<Vec<String>> {
    let tokenizer = Tokenizer::load_for(folder, model_folder)?;
    Ok(ids.iter().filter_map(|id| tokenizer.inner.id_to_token(*id)).collect())
}

/// The files of a multimodal model's processor. It reads its template from a file of its own, which
/// therefore gets `templates` too, unless those are the model's.
pub(crate) fn processor_files(
    model_folder: &Path,
    templates: Option<&Sources>,
) -> Result<Vec<SavedFile>> {
    let names = PROCESSOR_FILES.into_iter().chain([PROCESSOR_TEMPLATE]);
    let mut files = SavedFile::copies(model_folder, names)?;
    if let Some(file) = files.iter_mut().find(|file| file.name == PROCESSOR_TEMPLATE)
        && let Some(Sources { default, .. }) = templates
        && Sources::in_folder(model_folder)?.is_none_or(|own| own.default != *default)
    {
        let fields = Map::from_iter([("chat_template".into(), default.as_str().into())]);
        *file = SavedFile::json(PROCESSOR_TEMPLATE, fields);
    }
    Ok(files)
}

/// The files that describe a whole model, whose weights are floats.
pub(crate) fn config_files(
    folder: &Path,
    model: &ModelSection,
    grown: Option<usize>,
) -> Result<Vec<SavedFile>> {
    let original = read_object(folder, MODEL_CONFIG)?;
    let mut config = original.clone();
    model_config::remove_quantization(&mut config);
    if let Some(size) = grown {
        model_config::set(&mut config, "vocab_size", size.into());
    }
    let Some(spelling) = &model.eos_token else {
        let mut files = SavedFile::copies(folder, [MODEL_CONFIG, GENERATION_CONFIG])?;
        if config != original {
            files[0] = SavedFile::json(MODEL_CONFIG, config);
        }
        return Ok(files);
    };
    let eos = Tokenizer::for_model(model, folder)?.id_of_eos(spelling)?;
    model_config::set(&mut config, EOS_ID, eos.into());
    Ok(vec![SavedFile::json(MODEL_CONFIG, config), generation_config(folder, eos)?])
}

/// Makes the `config.json` among `files` name `dtype`, as in `"bfloat16"`. transformers loads a model
/// in the type that its config names, whatever its tensors are in.
pub fn set_dtype(files: &mut [SavedFile], dtype: &str) {
    let Some(file) = files.iter_mut().find(|file| file.name == MODEL_CONFIG) else { return };
    let text = String::from_utf8_lossy(&file.contents);
    let parsed = serde_json::from_str::<Map<String, Value>>(text.trim_start_matches('\u{feff}'));
    let Ok(original) = parsed else { return };
    let mut config = original.clone();
    model_config::edit_levels(&mut config, |level| {
        for key in ["dtype", "torch_dtype"] {
            if let Some(Value::String(named)) = level.get_mut(key) {
                *named = dtype.into();
            }
        }
    });
    if config != original {
        *file = SavedFile::json(MODEL_CONFIG, config);
    }
}

/// Whether the tokenizer's files in `folder` have a chat template.
pub fn has_template(model: &ModelSection, folder: &Path) -> Result<bool> {
    let own = ModelSection { chat_template: ChatTemplate::Model, ..model.clone() };
    Ok(Sources::find(&own, folder)?.is_some())
}

/// The EOS that the tokenizer's files in `folder` name.
pub fn named_eos(folder: &Path) -> Result<Option<String>> {
    Ok(tokenizer::TokenizerConfig::read(folder)?.spelling("eos_token"))
}

/// The model's own, which stops at `eos` as well.
fn generation_config(folder: &Path, eos: u32) -> Result<SavedFile> {
    let mut config = read_object(folder, GENERATION_CONFIG)?;
    // With this, transformers would take its settings from config.json again.
    config.shift_remove("_from_model_config");
    let others = stop_ids(folder)?.into_iter().filter(|&id| id != eos);
    config.insert(EOS_ID.into(), [eos].into_iter().chain(others).collect());
    Ok(SavedFile::json(GENERATION_CONFIG, config))
}

/// The tokens at which transformers stops generating with the model in `folder`.
pub(crate) fn stop_ids(folder: &Path) -> Result<Vec<u32>> {
    for name in [GENERATION_CONFIG, MODEL_CONFIG] {
        let ids = match model_config::get(&read_object(folder, name)?, EOS_ID).cloned() {
            None => continue,
            Some(Value::Array(ids)) => ids,
            Some(id) => vec![id],
        };
        return Ok(ids.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect());
    }
    Ok(Vec::new())
}
