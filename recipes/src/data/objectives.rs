//! One row to the examples of the recipe's objective.

use serde_json::{Map, Value};

use super::encode::{EncodedRow, Encoder};
use super::fields::Fields;
use super::note::{Missing, Note};
use super::row::Row;
use super::row::preference::{self, JudgedRow};
use super::row::prompt::PromptRow;
use super::{Detail, Example, Question, RuleScorer, estimate};
use crate::{Columns, Error, Objective, Result, RewardRule, RewardSource, TooLong};

pub(super) fn encode(
    encoder: &Encoder,
    record: &Map<String, Value>,
    columns: &Columns,
    outcome: &mut EncodedRow,
) -> Result<()> {
    match encoder.recipe.train.objective {
        Objective::Sft => encoder.supervised(record, columns, outcome)?,
        Objective::Dpo | Objective::Kto => preferences(encoder, record, columns, outcome)?,
        Objective::Grpo => return prompt(encoder, record, columns, outcome),
    }
    if let Some(first) = outcome.examples.first_mut().filter(|_| encoder.keeps_questions) {
        first.detail.question = Some(question(encoder, record, columns)?);
    }
    Ok(())
}

/// For DPO one example that has both answers, and for KTO one for each.
fn preferences(
    encoder: &Encoder,
    record: &Map<String, Value>,
    columns: &Columns,
    outcome: &mut EncodedRow,
) -> Result<()> {
    let verdicts =
        preference::read(record, columns, encoder.recipe, encoder.templates, &mut outcome.notes)?;
    let count = verdicts.len();
    for JudgedRow { row, is_desirable, is_raw } in verdicts {
        let mut texts = match row {
            Row::Pair(chat) if is_raw && encoder.missing != Some(Missing::Tokenizer) => {
                vec![encoder.joined(&chat, outcome)?]
            }
            row => encoder.uncut(row, outcome)?,
        };
        if texts.len() > 1 {
            return Err(Error::new(
                "the answer has several turns with reasoning, which the chat template cannot show in one text",
                "end the answer with its first turn, or remove the reasoning of the earlier ones",
            ));
        }
        let Some(mut text) = texts.pop() else { continue };
        // Nothing predicts a first token, and in a pair the other answer's last comes before it.
        text.example.labels.iter_mut().take(1).for_each(|label| *label = None);
        text.example.detail.is_desirable = Some(is_desirable);
        encoder.fit(text, outcome)?;
    }
    let examples = std::mem::take(&mut outcome.examples);
    outcome.examples = match &examples[..] {
        _ if examples.len() < count => Vec::new(),
        [chosen, rejected]
            if chosen.input_ids == rejected.input_ids && encoder.missing.is_none() =>
        {
            outcome.notes.push(Note::SameAnswers);
            Vec::new()
        }
        [chosen, rejected] if encoder.recipe.train.objective == Objective::Dpo => vec![Example {
            input_ids: [&chosen.input_ids[..], &rejected.input_ids].concat(),
            labels: [&chosen.labels[..], &rejected.labels].concat(),
            detail: Detail { rejected_at: Some(chosen.input_ids.len()), ..Detail::default() },
        }],
        _ => examples,
    };
    Ok(())
}

/// A prompt is never cut, and must leave room for a token.
fn prompt(
    encoder: &Encoder,
    record: &Map<String, Value>,
    columns: &Columns,
    outcome: &mut EncodedRow,
) -> Result<()> {
    let question = match encoder.missing.filter(|missing| *missing == Missing::Tokenizer) {
        None => question(encoder, record, columns)?,
        Some(missing) => {
            outcome.notes.push(Note::Estimated(missing));
            let ids = match PromptRow::read(
                &Fields::new(record, columns),
                encoder.recipe.data.system.as_deref(),
            )? {
                PromptRow::Chat { chat, .. } => estimate::chat(&chat).input_ids,
                PromptRow::Text(text) => estimate::text(&text).input_ids,
                PromptRow::Tokens(ids) => ids,
            };
            Question { ids, row: Map::new() }
        }
    };
    let length = question.ids.len();
    if length < encoder.most_tokens() {
        let input_ids = question.ids.clone();
        let detail = Detail { question: Some(question), ..Detail::default() };
        outcome.examples.push(Example { input_ids, labels: vec![None; length], detail });
    } else if encoder.recipe.data.too_long == TooLong::Error {
        return Err(Error::new(
            format!(
                "the prompt has {length} tokens, which leave no room within {}",
                encoder.limit_in_words()
            ),
            "raise data.max_length, or set data.too_long to \"drop\"",
        ));
    } else {
        outcome.notes.push(Note::TooLong);
    }
    Ok(())
}

/// Refuses a row that lacks what a reward compares with.
fn question(encoder: &Encoder, record: &Map<String, Value>, columns: &Columns) -> Result<Question> {
    let question = encoder.question_reader()?.read(record, columns)?;
    question.ids.iter().try_for_each(|&id| encoder.in_vocabulary(id.into()).map(drop))?;
    let rewards = &encoder.recipe.rewards;
    if rewards.is_empty() && encoder.keeps_questions {
        RuleScorer::check(&RewardRule::ExactMatch(None), &question.row)?;
    }
    for reward in rewards {
        if let RewardSource::Rule(rule) = &reward.source {
            RuleScorer::check(rule, &question.row)?;
        }
    }
    Ok(question)
}
