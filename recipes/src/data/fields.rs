//! A record's fields, found by their usual names or through `data.columns`, in any case.

use serde_json::{Map, Value};

use crate::error::excerpt;
use crate::{Choice, Column, Data, Error, Result};

/// The columns that make a row something to train on.
pub(super) const MAIN: [Column; 4] =
    [Column::Messages, Column::Prompt, Column::Completion, Column::Text];

/// What is read of a row beside its columns, if only to refuse it.
#[rustfmt::skip]
const OTHERS: [&str; 15] = [
    "input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks",
    "functions", "history", "chosen", "rejected", "label", "question", "answer", "response",
    "kto_tag", "chat_template_kwargs",
];

/// Fields that a row's author most likely meant the model to see, and that no shape reads.
#[rustfmt::skip]
const TELLING: [&str; 8] =
    ["context", "reasoning", "reasoning_content", "thinking", "image", "images", "audios", "videos"];

/// Names that the two halves of an exchange often have. They are suggested, never assumed.
const LIKELY: [&[&str]; 2] = [
    &["prompt", "instruction", "question", "query", "problem", "user", "input"],
    &["completion", "output", "response", "answer", "solution", "assistant", "target"],
];

/// A column's names in OpenAI's and TRL's rows, and then in Alpaca's and ShareGPT's.
fn usual_names(column: Column) -> &'static [&'static str] {
    match column {
        Column::Prompt => &["prompt", "instruction"],
        Column::Completion => &["completion", "output"],
        Column::Messages => &["messages", "conversations", "conversation"],
        Column::System => &["system", "system_prompt"],
        Column::Input => &["input"],
        Column::Tools => &["tools"],
        Column::Text => &["text"],
    }
}

/// A name without the differences that a spreadsheet's header tends to have.
pub(super) fn folded(name: &str) -> String {
    name.trim().to_lowercase().replace([' ', '-', '\u{A0}'], "_")
}

fn names_one_of(name: &str, columns: &[Column], data: &Data) -> bool {
    let name = folded(name);
    columns.iter().any(|column| match data.columns.get(column) {
        Some(field) => folded(field) == name,
        None => usual_names(*column).contains(&&*name),
    })
}

/// Whether a field of this name is something to train on.
pub(super) fn is_main(name: &str, data: &Data) -> bool {
    names_one_of(name, &MAIN, data) || folded(name) == "input_ids"
}

/// Whether a field of this name is read at all.
pub(super) fn is_known(name: &str, data: &Data) -> bool {
    names_one_of(name, Column::ALL, data)
        || OTHERS.iter().chain(&TELLING).any(|other| *other == folded(name))
}

/// The error for rows with these fields, none of which says what to train on.
pub(super) fn unknown_shape(names: &[String], data: &Data) -> Error {
    let fields = excerpt(format!("{names:?}"));
    if let Some(field) = MAIN.iter().find_map(|column| data.columns.get(column)) {
        let problem = format!("there is no {field:?} among the fields {fields}");
        return Error::new(problem, "check its spelling in data.columns");
    }
    let problem = format!("cannot tell what to train on in a row with the fields {fields}");
    Error::new(
        problem,
        suggestion(names).unwrap_or_else(|| {
            "a row needs messages, prompt and completion, text, or input_ids; map other names like \
         data.columns = { prompt = \"question\", completion = \"answer\" }"
                .into()
        }),
    )
}

/// The `columns` line for fields whose names show an exchange.
fn suggestion(names: &[String]) -> Option<String> {
    let [prompt, completion] = LIKELY.map(|likely| {
        likely.iter().find_map(|likely| names.iter().find(|name| folded(name) == *likely))
    });
    let context = names.iter().find(|name| folded(name) == "context");
    let input = context.map_or_else(String::new, |name| format!(", input = {name:?}"));
    Some(format!(
        "if these are the two halves, set data.columns = {{ prompt = {:?}{input}, completion = {:?} }}",
        prompt?, completion?
    ))
}

pub(super) struct Fields<'a> {
    /// Each field by its folded name, and as it is written.
    all: Vec<(String, &'a String, &'a Value)>,
    pub data: &'a Data,
}

impl<'a> Fields<'a> {
    pub fn new(record: &'a Map<String, Value>, data: &'a Data) -> Self {
        Self { all: record.iter().map(|(name, value)| (folded(name), name, value)).collect(), data }
    }

    /// The field of this very name, or else of this name in another case, even if it is null.
    pub fn find(&self, name: &str) -> Option<&'a Value> {
        let alike = || {
            let name = folded(name);
            self.all.iter().find(|field| field.0 == name)
        };
        self.all.iter().find(|field| field.1 == name).or_else(alike).map(|field| field.2)
    }

    /// A field by its usual name, unless `data.columns` gives that name another meaning.
    pub fn own(&self, name: &str) -> Option<&'a Value> {
        let is_taken = || self.data.columns.values().any(|field| folded(field) == name);
        self.find(name).filter(|value| !value.is_null() && !is_taken())
    }

    /// As [`Fields::own`], unless it is an empty cell.
    pub fn filled(&self, name: &str) -> Option<&'a Value> {
        self.own(name).filter(|value| *value != "")
    }

    pub fn get(&self, column: Column) -> Option<&'a Value> {
        match self.data.columns.get(&column) {
            Some(field) => self.find(field).filter(|value| !value.is_null()),
            None => usual_names(column).iter().find_map(|name| self.own(name)),
        }
    }

    /// Those that hold something which is left out, and is probably missed.
    pub fn unused(&self) -> impl Iterator<Item = &'static str> {
        let is_a_list = self.get(Column::Prompt).is_some_and(Value::is_array);
        let all = TELLING.into_iter().chain(is_a_list.then_some("input"));
        all.filter(|name| {
            self.filled(name).is_some_and(|it| it.as_array().is_none_or(|it| !it.is_empty()))
        })
    }

    fn name(&self, column: Column) -> String {
        self.data.columns.get(&column).cloned().unwrap_or_else(|| column.to_string())
    }

    pub fn names(&self) -> Vec<String> {
        self.all.iter().map(|field| field.1.clone()).collect()
    }

    pub fn required(&self, column: Column) -> Result<&'a Value> {
        self.get(column).ok_or_else(|| {
            let (name, names) = (self.name(column), self.names());
            let fields = excerpt(format!("{names:?}"));
            let mend =
                format!("fill it in, or name the field that holds the {column} in data.columns");
            let is_unnamed = self.data.columns.is_empty()
                && usual_names(column).iter().all(|name| self.find(name).is_none());
            Error::new(
                format!("the row has no \"{name}\"; its fields are {fields}"),
                suggestion(&names).filter(|_| is_unnamed).unwrap_or(mend),
            )
        })
    }

    pub fn text(&self, column: Column) -> Result<String> {
        match self.required(column)? {
            Value::String(text) => Ok(text.clone()),
            // Unlike a fraction or a truth value, a whole number has one spelling.
            Value::Number(number) if !number.is_f64() && column != Column::Text => {
                Ok(number.to_string())
            }
            other => Err(Error::new(
                format!("\"{}\" is not text: {}", self.name(column), excerpt(other)),
                "write it as a string, in quotes, and give each row an object of its own",
            )),
        }
    }

    pub fn optional_text(&self, column: Column) -> Result<Option<String>> {
        let text = self.get(column).map(|_| self.text(column)).transpose()?;
        Ok(text.filter(|text| !text.is_empty()))
    }
}
