//! Preference rows, for DPO and KTO. Supervised training refuses them, as it would teach the answers that
//! they mark as bad.

use serde_json::{Map, Value};

use super::Row;
use crate::chat::{Chat, Message, Sources, as_flag};
use crate::data::fields::{Fields, folded, likely_prompt};
use crate::data::note::Note;
use crate::error::excerpt;
use crate::{Column, Columns, Error, Objective, Recipe, Result};

const OWN: [Column; 3] = [Column::Chosen, Column::Rejected, Column::Label];

/// A prompt with one answer, of which alone the turns are trained.
pub(in crate::data) struct JudgedRow {
    pub row: Row,
    pub is_desirable: bool,
    /// Whether its text has a format of its own, and so gets no template.
    pub is_raw: bool,
}

/// The chosen and the rejected answer, or for KTO one that has a label.
pub(in crate::data) fn read(
    record: &Map<String, Value>,
    columns: &Columns,
    recipe: &Recipe,
    templates: Option<&Sources>,
    notes: &mut Vec<Note>,
) -> Result<Vec<JudgedRow>> {
    let fields = &Fields::new(record, columns);
    let has_prompt = fields.peek(Column::Prompt).is_some();
    let mut shared = columns.clone();
    shared.named.retain(|column, _| !OWN.contains(column));
    let mut read = |completion: Option<&String>| {
        let mut columns = shared.clone();
        let others = OWN.into_iter().filter_map(|column| fields.name_found(column));
        columns.ignored.extend(others.filter(|name| Some(name) != completion));
        if let Some(name) = completion {
            columns.named.insert(Column::Completion, name.clone());
            // Some sets repeat the chosen chat there.
            let is_spare = has_prompt && !columns.named.contains_key(&Column::Messages);
            columns.ignored.extend(is_spare.then(|| "messages".into()));
        }
        Row::read(&Fields::new(record, &columns), recipe, templates, notes)
    };
    let is_pair =
        [Column::Chosen, Column::Rejected].into_iter().any(|it| fields.peek(it).is_some());
    if !is_pair && recipe.train.objective == Objective::Kto {
        let is_desirable = label(fields)?;
        let mut row = read(None)?;
        let question = messages(&mut row).iter().rposition(|turn| turn.role == "user");
        leave_untrained(&mut row, question.unwrap_or(0));
        return Ok(vec![JudgedRow { row, is_desirable, is_raw: false }]);
    }
    let answers = [fields.required(Column::Chosen)?, fields.required(Column::Rejected)?];
    let is_implicit = !has_prompt && fields.peek(Column::Messages).is_none();
    let texts = answers[0].as_str().zip(answers[1].as_str());
    let raw = texts.filter(|(chosen, _)| is_implicit && Message::list(&(*chosen).into()).is_err());
    let [mut chosen, mut rejected] = match raw {
        Some((chosen, rejected)) => split_texts(fields, [chosen, rejected])?,
        None => [
            read(fields.name_found(Column::Chosen).as_ref())?,
            read(fields.name_found(Column::Rejected).as_ref())?,
        ],
    };
    let pairs = messages(&mut chosen).iter().zip(&*messages(&mut rejected));
    let is_same = |(a, b): &(&Message, &Message)| {
        (&a.role, &a.content, &a.extra) == (&b.role, &b.content, &b.extra)
    };
    let prompt =
        pairs.take_while(is_same).count().min(messages(&mut chosen).len().saturating_sub(1));
    let verdict = |mut row, is_desirable| {
        leave_untrained(&mut row, prompt);
        JudgedRow { row, is_desirable, is_raw: raw.is_some() }
    };
    Ok(vec![verdict(chosen, true), verdict(rejected, false)])
}

fn messages(row: &mut Row) -> &mut [Message] {
    match row {
        Row::Chat(chat) | Row::Pair(chat) => &mut chat.messages,
        _ => &mut [],
    }
}

fn leave_untrained(row: &mut Row, turns: usize) {
    messages(row).iter_mut().take(turns).for_each(|turn| turn.trained = false);
}

fn label(fields: &Fields) -> Result<bool> {
    let label = fields.required(Column::Label)?;
    as_flag(label).ok_or_else(|| {
        Error::new(
            format!("the label is {}", excerpt(label)),
            "write true for a good answer, and false for a bad one",
        )
    })
}

/// Two texts whose prompt is what they start with. A space before the first difference is the answers'.
fn split_texts(fields: &Fields, texts: [&str; 2]) -> Result<[Row; 2]> {
    let pairs = texts[0].chars().zip(texts[1].chars());
    let shared = pairs.take_while(|(a, b)| a == b).map(|(it, _)| it.len_utf8()).sum();
    let prompt = texts[0][..shared].strip_suffix(' ').unwrap_or(&texts[0][..shared]);
    let names = fields.names();
    let likely = likely_prompt(&names);
    if likely.is_some() || !prompt.contains(char::is_whitespace) {
        let name = likely.map_or("the prompt's field", String::as_str);
        let help = format!("name it, like data.columns = {{ prompt = {name:?} }}");
        return Err(Error::new("the pair has no prompt", help));
    }
    Ok(texts.map(|text| {
        let messages =
            vec![Message::new("user", prompt), Message::new("assistant", &text[prompt.len()..])];
        Row::Pair(Chat { messages, tools: None })
    }))
}

pub(in crate::data) fn refuse(fields: &Fields) -> Result<()> {
    let refusal = |field: &str, help: String| {
        let objective =
            if field.contains("chosen") || field.contains("rejected") { "dpo" } else { "kto" };
        let problem = format!(
            "this is a preference row (it has \"{field}\"), and train.objective is \"sft\""
        );
        Err(Error::new(problem, format!("set train.objective = \"{objective}\"; or {help}")))
    };
    if let Some(column) = OWN.iter().find(|column| fields.columns.named.contains_key(column)) {
        return refusal(&column.to_string(), "remove it from data.columns".into());
    }
    if fields.columns.named.values().any(|field| folded(field).starts_with("chosen")) {
        fields.filled("rejected");
    } else if let Some(field) = ["chosen", "rejected"].into_iter().find(|field| fields.has(field)) {
        return refusal(field, advice(fields));
    }
    if let Some(field) =
        ["rejected_response", "rejected_messages"].into_iter().find(|it| fields.has(it))
    {
        let help = format!(
            "to train on the good answers alone, set data.columns = {{ ignore = [{field:?}] }}"
        );
        return Err(Error::new(
            format!(
                "this is a preference row (it has \"{field}\"), in a form that rpipe does not read"
            ),
            help,
        ));
    }
    let answers = fields.peek(Column::Messages).or(fields.peek(Column::Completion)).is_some();
    let is_verdict =
        |field: &&str| fields.has(field) && fields.find(field).and_then(as_flag).is_some();
    match ["label", "kto_tag"].into_iter().filter(|_| answers).find(is_verdict) {
        Some(field) => refusal(
            field,
            format!(
                "keep only the rows with good answers, and then set data.columns = {{ ignore = [{field:?}] }}"
            ),
        ),
        None => Ok(()),
    }
}

/// The columns that train on the good answer alone.
fn advice(fields: &Fields) -> String {
    let has_prompt = fields.peek(Column::Prompt).or(fields.peek(Column::Messages)).is_some();
    let is_user = |turn: &Value| turn["role"] == "user" || turn["from"] == "human";
    let columns = match (fields.find("chosen"), likely_prompt(&fields.names())) {
        (None | Some(Value::Null), _) => {
            return "remove the rejected field, and the rows with no good answer".into();
        }
        (Some(Value::Array(turns)), _) if turns.iter().any(is_user) => {
            "messages = \"chosen\"".into()
        }
        _ if has_prompt => "completion = \"chosen\"".into(),
        (_, Some(prompt)) => format!("prompt = {prompt:?}, completion = \"chosen\""),
        (Some(Value::String(_)), None) if fields.names().len() == 2 => "text = \"chosen\"".into(),
        _ => "prompt = \"the prompt's field\", completion = \"chosen\"".to_string(),
    };
    format!("to train on the good answers alone, set data.columns = {{ {columns} }}")
}
