//! The key of tokenised data in the cache: a hash of all that its tokens and warnings depend on.

use std::io;
use std::path::Path;
use std::time::SystemTime;

use xxhash_rust::xxh3::Xxh3;

use super::Limits;
use super::file;
use super::sources::{DataFile, Listed};
use crate::chat::Sources;
use crate::digests::feed_file;
use crate::{DataSection, ModelSection, Recipe, Source, tokenizer};

/// The hash of everything but the data files. Paths are no part of it, so files may move.
pub(super) fn of_settings(
    recipe: &Recipe,
    folder: &Path,
    templates: Option<&Sources>,
    limits: Limits,
    keeps_questions: bool,
) -> Xxh3 {
    // In full, so that a new key of the recipe cannot be forgotten here.
    let DataSection {
        columns,
        system,
        max_length,
        too_long,
        train_on,
        train: _,
        eval: _,
        split_seed: _,
        eval_overlap: _,
        shuffle: _,
    } = &recipe.data;
    let ModelSection {
        template_args,
        eos_token,
        add_tokens,
        written_args: _,
        chat_template: _,
        template_date: _,
        path: _,
        written_path: _,
        revision: _,
        quantize: _,
        weights: _,
    } = &recipe.model;
    let texts =
        Vec::from_iter(templates.iter().flat_map(|t| [Some(&t.default), t.tool_use.as_ref()]));
    let is_dated = texts.iter().flatten().any(|text| text.contains("strftime_now"));
    let date = is_dated.then(|| recipe.model.template_date());
    // Any other build may tokenise in another way.
    let module = process_path::get_dylib_path().filter(|it| it.extension() == Some("so".as_ref()));
    let code = module.or_else(|| std::env::current_exe().ok());
    let build = (env!("CARGO_PKG_VERSION"), code.and_then(|file| stamp(&file)));
    let files = tokenizer::INPUTS.map(|name| content(&folder.join(name)).ok());
    let objective = (recipe.train.objective, keeps_questions, &recipe.rewards);
    let data = (columns, system, max_length, too_long, train_on, limits, objective);
    let mut hash = Xxh3::new();
    hash.update(
        format!("{:?}", (build, files, texts, template_args, date, eos_token, add_tokens, data))
            .as_bytes(),
    );
    hash
}

/// There is none if a file cannot be read, or is a pipe, which can be read only once.
pub(super) fn of_sources(settings: &Xxh3, sources: &[Listed]) -> Option<u128> {
    let mut hash = settings.clone();
    for Listed { source, files, commit, .. } in sources {
        let Source { columns, max_rows, origin: _, subset: _, split: _, repeat: _ } = source;
        hash.update(format!("{:?}", (columns, max_rows, commit, files.len())).as_bytes());
        for file in files {
            let about = match file {
                DataFile::Local(path) => {
                    format!(
                        "{:?}",
                        (path.is_file().then(|| content(path).ok())??, file::suffix(path))
                    )
                }
                DataFile::Remote(_, name) => format!("{name:?}"),
            };
            hash.update(about.as_bytes());
        }
    }
    Some(hash.digest128())
}

/// Of all the local files.
pub(super) fn stamps(sources: &[Listed]) -> Vec<Option<(u64, SystemTime)>> {
    let of_file =
        |file: &DataFile| if let DataFile::Local(path) = file { stamp(path) } else { None };
    sources.iter().flat_map(|listed| &listed.files).map(of_file).collect()
}

/// A file's size and the time of its last change.
fn stamp(path: &Path) -> Option<(u64, SystemTime)> {
    let about = path.metadata().ok()?;
    Some((about.len(), about.modified().ok()?))
}

fn content(path: &Path) -> io::Result<u128> {
    let mut hash = Xxh3::new();
    feed_file(path, |piece| hash.update(piece))?;
    Ok(hash.digest128())
}
