//! A recipe's data as a whole: what is trained on, what is held out, and what is odd about the two.

use std::collections::BTreeMap;
use std::path::Path;

use super::encode::Encoder;
use super::estimate::IfMissing;
use super::examples::{DividedExamples, Examples};
use super::faults::Faults;
use super::loading::{Loader, Loading};
use super::order::Order;
use super::random::Random;
use super::read::{Reader, Tokenised};
use super::sources::Role;
use super::{Counts, Dataset, Limits, Outline, TokenCache, key};
use crate::chat::Sources;
use crate::hub::Hub;
use crate::{
    DataSection, DataSource, Error, Eval, ModelSection, Overlap, Recipe, Result, Source, Warning,
    saved,
};

impl Loader {
    /// With the user's caches.
    pub fn from_env() -> Self {
        Self {
            cache: TokenCache::from_env(),
            hub: Hub::from_env(),
            reads_past_bad_rows: false,
            keeps_questions: false,
        }
    }

    /// Reads and tokenises the recipe's data, unless the cache has it. The tokenizer in
    /// `model_folder` is loaded only if a row needs it.
    pub fn load(
        &self,
        recipe: &Recipe,
        model_folder: &Path,
        limits: Limits,
        mut progress: impl FnMut(Loading),
    ) -> Result<Dataset> {
        let dataset = self.build(recipe, model_folder, limits, &mut progress, IfMissing::Refuse)?;
        let templates = Sources::find(&recipe.model, model_folder)?;
        let mut files =
            saved::tokenizer_files(model_folder, templates.as_ref(), Some(&recipe.model))?;
        files.extend(saved::processor_files(model_folder, templates.as_ref())?);
        Ok(Dataset { files, ..dataset })
    }

    /// The outline and the warnings of the recipe's [`Dataset`].
    ///
    /// A row that needs a tokenizer or a chat template that `model_folder` lacks gets a length
    /// estimated from its text, and one warning says so. Random rows are not generated.
    pub fn outline(
        &self,
        recipe: &Recipe,
        model_folder: &Path,
        limits: Limits,
        mut progress: impl FnMut(Loading),
    ) -> Result<(Outline, Vec<Warning>)> {
        let dataset =
            self.build(recipe, model_folder, limits, &mut progress, IfMissing::Estimate)?;
        Ok((dataset.outline(), dataset.warnings))
    }

    /// All but the files to save.
    fn build(
        &self,
        recipe: &Recipe,
        folder: &Path,
        limits: Limits,
        progress: &mut dyn FnMut(Loading),
        if_missing: IfMissing,
    ) -> Result<Dataset> {
        let data = &recipe.data;
        let templates = Sources::find(&recipe.model, folder)?;
        templates.iter().try_for_each(|templates| templates.check_args(&recipe.model))?;
        let mut reader = Reader {
            encoder: Encoder::new(
                recipe,
                folder,
                templates.as_ref(),
                limits,
                if_missing,
                self.keeps_questions,
            ),
            settings: key::of_settings(
                recipe,
                folder,
                templates.as_ref(),
                limits,
                self.keeps_questions,
            ),
            data,
            loader: self,
            progress,
            faults: Faults::default(),
        };
        let train_sources = if let DataSource::Sources(all) = &data.train { &all[..] } else { &[] };
        let eval_sources = if let Some(Eval::Sources(all)) = &data.eval { &all[..] } else { &[] };
        let mut read = |sources: &[Source], role| {
            if sources.is_empty() { Ok(None) } else { reader.read(sources, role) }
        };
        let both = read(train_sources, Role::Train)
            .and_then(|train| Ok((train, read(eval_sources, Role::Eval)?)));
        if let Some(error) = reader.faults.into_error(both.as_ref().err().cloned()) {
            return Err(error);
        }
        let (of_train, of_eval) = both?;

        let parts = || of_train.iter().chain(&of_eval);
        let mut warnings = Vec::from_iter(parts().flat_map(|part| part.warnings.clone()));
        let commits = parts().flat_map(|part| part.commits.clone()).collect();
        let end_of_turn =
            of_train.as_ref().map(|it| it.summary.end_of_turn.clone()).unwrap_or_default();
        let repeats =
            |sources: &[Source]| Vec::from_iter(sources.iter().map(|source| source.repeat));
        let mut longest_row = of_train.as_ref().map(|it| it.longest_row.clone());
        let DividedExamples { train, mut held_out } = match (of_train, &data.eval) {
            (None, _) => DividedExamples {
                train: Examples::random(Random::new(recipe, limits)?),
                held_out: Examples::none(),
            },
            (Some(Tokenised { store, summary, .. }), Some(Eval::Share(share))) => {
                Examples::divided(
                    store,
                    &summary,
                    &repeats(train_sources),
                    *share,
                    data.split_seed(),
                )?
            }
            (Some(Tokenised { store, summary, .. }), _) => DividedExamples {
                train: Examples::all(store, &summary, &repeats(train_sources)),
                held_out: Examples::none(),
            },
        };
        if let Some(Tokenised { store, summary, longest_row: own, .. }) = of_eval {
            held_out = Examples::all(store, &summary, &repeats(eval_sources));
            if held_out.counts.longest > train.counts.longest {
                longest_row = Some(own);
            }
        }
        warnings.extend(part_overlap(data, &train, &mut held_out)?);
        warnings.extend(never_stops(&recipe.model, folder, &end_of_turn)?);
        warnings.extend(beyond_context(recipe, limits, train.counts));
        let order = Order::new(recipe, train.counts.examples);
        Ok(Dataset {
            train,
            held_out,
            end_of_turn,
            warnings,
            files: Vec::new(),
            order,
            longest_row,
            commits,
        })
    }
}

/// Takes the training examples out of `held_out`, where they would flatter the model, and says so.
fn part_overlap(
    data: &DataSection,
    train: &Examples,
    held_out: &mut Examples,
) -> Result<Option<Warning>> {
    const KEEP: &str = "to score them all the same, set data.eval_overlap = \"keep\"";
    let all = held_out.counts.examples;
    if all == 0 || data.eval_overlap() == Overlap::Keep {
        return Ok(None);
    }
    match held_out.leave_out(train) {
        0 => Ok(None),
        count if count == all => Err(Error::new(
            "every held-out example is also a training example",
            format!("give data.eval rows that are not trained on; or {KEEP}"),
        )),
        count => Ok(Some(Warning::new(
            format!(
                "{count} of {all} held-out examples are also training examples, and are left out"
            ),
            KEEP,
        ))),
    }
}

/// Warns if generation would run on past every token that the data ends its turns with.
fn never_stops(
    model: &ModelSection,
    folder: &Path,
    end_of_turn: &BTreeMap<u32, String>,
) -> Result<Option<Warning>> {
    let Some(end) = end_of_turn.values().next() else { return Ok(None) };
    let problem = match &model.eos_token {
        Some(eos) if end_of_turn.values().any(|end| end == eos) => return Ok(None),
        Some(eos) => format!("turns end with {end}, and never with model.eos_token, {eos}"),
        None => {
            let stops = saved::stop_ids(folder)?;
            if stops.is_empty() || stops.iter().any(|id| end_of_turn.contains_key(id)) {
                return Ok(None);
            }
            format!("turns end with {end}, at which the model's config does not stop generation")
        }
    };
    Ok(Some(Warning::new(problem, format!("set model.eos_token = {end:?}"))))
}

fn beyond_context(recipe: &Recipe, limits: Limits, counts: Counts) -> Option<Warning> {
    let most = recipe.data.max_length.unwrap_or(counts.longest);
    (most > limits.context_length).then(|| {
        Warning::new(
            format!(
                "a row may have {most} tokens, above the model's context of {} tokens; the longest \
                 example has {}",
                limits.context_length, counts.longest
            ),
            format!("set data.max_length to {} or less", limits.context_length),
        )
    })
}
