//! The tokens that a job adds to its model: the recipe's, or those of the adapter that it continues.

use std::path::Path;

use rpipe_engine::{Adapter, Architecture};
use rpipe_recipes::{Recipe, added_token_ids, token_spellings};

use crate::error::{Error, Result};

/// Their ids. The adapter's tokens are filled into a `recipe` that lists none.
pub(super) fn settle(
    recipe: &mut Recipe,
    base: &Path,
    arch: &Architecture,
    start: Option<&Adapter>,
) -> Result<Vec<u32>> {
    let has_tokenizer = |folder: &&Path| folder.join("tokenizer.json").is_file();
    let held = start.and_then(|it| it.token_rows.as_ref()).map_or(&[][..], |rows| &rows.ids);
    if recipe.model.add_tokens.is_empty() {
        let spelt = recipe.lora.from.as_deref().filter(has_tokenizer).filter(|_| !held.is_empty());
        let Some(adapter) = spelt else { return Ok(held.into()) };
        recipe.model.add_tokens = token_spellings(adapter, base, held)?;
    }
    let ids = if has_tokenizer(&base) {
        added_token_ids(&recipe.model, base)?
    } else {
        // A plan may have only the config.
        (arch.vocabulary as u32..).take(recipe.model.add_tokens.len()).collect()
    };
    if start.is_none() || ids == held {
        return Ok(ids);
    }
    Err(Error::setup(
        format!(
            "model.add_tokens have the ids {ids:?}, and the adapter in lora.from has rows for {held:?}"
        ),
        "remove model.add_tokens; to add more, merge the adapter first, and train on the merged model",
    ))
}
