//! A record's fields, found by their usual names or through `data.columns`, in any case.

use std::cell::RefCell;
use std::ptr;

use serde_json::{Map, Value};

use crate::error::excerpt;
use crate::toml_file::Choice;
use crate::{Column, Columns, Error, Result};

/// The columns that make a row something to train on.
pub(super) const MAIN: [Column; 4] =
    [Column::Messages, Column::Prompt, Column::Completion, Column::Text];

/// What is read of a row beside its columns.
const OTHERS: [&str; 5] = ["input_ids", "labels", "functions", "history", "chat_template_kwargs"];

/// Names that the two halves of an exchange often have. They are suggested, never assumed.
const LIKELY: [&[&str]; 2] = [
    &["prompt", "instruction", "question", "query", "problem", "user", "input"],
    &["completion", "output", "response", "answer", "solution", "assistant", "target"],
];

/// A column's names in OpenAI's and TRL's rows, and then in Alpaca's, ShareGPT's and other vendors'.
fn usual_names(column: Column) -> &'static [&'static str] {
    match column {
        Column::Prompt => &["prompt", "instruction"],
        Column::Completion => &["completion", "output"],
        Column::Messages => &["messages", "conversations", "conversation", "contents"],
        Column::System => &["system", "system_prompt", "systeminstruction", "system_instruction"],
        // Such a field may also be a setting, as in `"reasoning": "on"`.
        Column::Reasoning => &[],
        Column::Input => &["input"],
        Column::Tools => &["tools", "toolconfig"],
        Column::Text => &["text"],
        Column::Chosen => &["chosen"],
        Column::Rejected => &["rejected"],
        Column::Label => &["label", "kto_tag"],
    }
}

/// A name without the differences that a spreadsheet's header tends to have.
pub(super) fn folded(name: &str) -> String {
    name.trim().to_lowercase().replace([' ', '-', '\u{A0}'], "_")
}

fn names_one_of(name: &str, some: &[Column], columns: &Columns) -> bool {
    let name = folded(name);
    some.iter().any(|column| match columns.named.get(column).map(|field| folded(field)) {
        Some(field) => {
            field.strip_prefix(&name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        }
        None => usual_names(*column).contains(&&*name),
    })
}

/// Whether a field of this name is something to train on, or holds that.
pub(super) fn is_main(name: &str, columns: &Columns) -> bool {
    names_one_of(name, &MAIN, columns) || ["input_ids", "chosen"].contains(&&*folded(name))
}

/// Whether a field of this name may be part of an example.
pub(super) fn is_known(name: &str, columns: &Columns) -> bool {
    names_one_of(name, Column::ALL, columns) || OTHERS.contains(&&*folded(name))
}

/// Whether half of an exchange often has this name.
pub(super) fn may_name_a_half(name: &str) -> bool {
    LIKELY.iter().any(|names| names.contains(&&*folded(name)))
}

/// The error for rows with these fields, none of which says what to train on.
pub(super) fn unknown_shape(names: &[String], columns: &Columns) -> Error {
    let fields = excerpt(format!("{names:?}"));
    if let Some(field) = MAIN.iter().find_map(|column| columns.named.get(column)) {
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
    let [prompt, completion] = LIKELY.map(|wanted| likely(wanted, names));
    let context = names.iter().find(|name| folded(name) == "context");
    let input = context.map_or_else(String::new, |name| format!(", input = {name:?}"));
    Some(format!(
        "if these are the two halves, set data.columns = {{ prompt = {:?}{input}, completion = {:?} }}",
        prompt?, completion?
    ))
}

/// The name among `names` that a prompt most likely has.
pub(super) fn likely_prompt(names: &[String]) -> Option<&String> {
    likely(LIKELY[0], names)
}

fn likely<'a>(wanted: &[&str], names: &'a [String]) -> Option<&'a String> {
    wanted.iter().find_map(|wanted| names.iter().find(|name| folded(name) == *wanted))
}

/// A record, which remembers what has been read of it.
pub(super) struct Fields<'a> {
    /// All but those that `data.columns` ignores.
    all: Vec<Field<'a>>,
    read: RefCell<Vec<&'a Value>>,
    pub columns: &'a Columns,
}

struct Field<'a> {
    name: &'a String,
    folded: String,
    value: &'a Value,
}

impl<'a> Fields<'a> {
    pub fn new(record: &'a Map<String, Value>, columns: &'a Columns) -> Self {
        let all = record.iter().map(|(name, value)| Field { name, folded: folded(name), value });
        let mut fields = Self { all: all.collect(), read: RefCell::default(), columns };
        let ignored = Vec::from_iter(columns.ignored.iter().filter_map(|name| fields.find(name)));
        fields.all.retain(|field| !ignored.iter().any(|it| ptr::eq(*it, field.value)));
        Self { read: ignored.into(), ..fields }
    }

    /// The field of this very name, or else of this name in another case, or else at this dotted path,
    /// even if it is null.
    pub fn find(&self, name: &str) -> Option<&'a Value> {
        let whole = |name: &str| {
            let alike = || {
                let name = folded(name);
                self.all.iter().find(|field| field.folded == name)
            };
            self.all.iter().find(|field| field.name == name).or_else(alike).map(|field| field.value)
        };
        whole(name).or_else(|| {
            let (first, rest) = name.split_once('.')?;
            rest.split('.').try_fold(whole(first)?, |value, step| match value {
                Value::Array(items) => items.get(step.parse::<usize>().ok()?),
                _ => value.get(step),
            })
        })
    }

    /// A field by its usual name, unless `data.columns` gives that name another meaning.
    fn own(&self, name: &str) -> Option<&'a Value> {
        let field = self.all.iter().find(|field| field.name == name);
        let field = field.or_else(|| self.all.iter().find(|field| field.folded == name))?;
        let is_taken = |path: &String| folded(path.split('.').next().unwrap_or(path)) == name;
        Some(field.value)
            .filter(|value| !value.is_null() && !self.columns.named.values().any(is_taken))
    }

    /// Whether there is such a field, and it is no empty cell.
    pub fn has(&self, name: &str) -> bool {
        self.own(name).is_some_and(|value| value != "")
    }

    /// Reads such a field.
    pub fn filled(&self, name: &str) -> Option<&'a Value> {
        let value = self.own(&folded(name)).filter(|value| *value != "");
        self.read.borrow_mut().extend(value);
        value
    }

    /// A column's value, which does not count as read.
    pub fn peek(&self, column: Column) -> Option<&'a Value> {
        match self.columns.named.get(&column) {
            Some(field) => self.find(field).filter(|value| !value.is_null()),
            None => usual_names(column).iter().find_map(|name| self.own(name)),
        }
    }

    pub fn get(&self, column: Column) -> Option<&'a Value> {
        let value = self.peek(column);
        self.read.borrow_mut().extend(value);
        value
    }

    pub fn was_read_as_text(&self, column: Column) -> bool {
        self.peek(column)
            .is_some_and(|value| self.is_read(value) && !value.is_array() && !value.is_object())
    }

    fn is_read(&self, value: &Value) -> bool {
        self.read.borrow().iter().any(|read| ptr::eq(*read, value))
    }

    /// Each field that holds something and has not been read, with its dotted path.
    pub fn unread(&self) -> Vec<(String, &'a Value)> {
        let mut unread = Vec::new();
        for field in self.all.iter().filter(|field| !self.is_read(field.value)) {
            self.add_unread(field.name.clone(), field.value, &mut unread);
        }
        unread
    }

    fn add_unread(&self, path: String, value: &'a Value, unread: &mut Vec<(String, &'a Value)>) {
        let is_empty = match value {
            Value::Null => true,
            Value::String(text) => text.trim().is_empty(),
            Value::Array(items) => items.is_empty(),
            _ => false,
        };
        if is_empty || self.is_read(value) {
            return;
        }
        let inside = folded(&path) + ".";
        let mut named = self.columns.named.values().chain(&self.columns.ignored);
        match value {
            _ if !named.any(|name| folded(name).starts_with(&inside)) => unread.push((path, value)),
            Value::Array(items) => (items.iter().enumerate())
                .for_each(|(at, item)| self.add_unread(format!("{path}.{at}"), item, unread)),
            Value::Object(fields) => (fields.iter())
                .for_each(|(name, item)| self.add_unread(format!("{path}.{name}"), item, unread)),
            _ => unread.push((path, value)),
        }
    }

    /// The names in `data.columns` of fields that a row can do without, and that this one lacks.
    pub fn lacking(&self) -> impl Iterator<Item = &'a String> {
        let optional = self.columns.named.iter().filter(|(column, _)| !MAIN.contains(column));
        optional.map(|(_, name)| name).filter(|name| self.find(name).is_none())
    }

    /// The name that a column has in this record, if it is there.
    pub fn name_found(&self, column: Column) -> Option<String> {
        let usual = || usual_names(column).iter().find(|name| self.own(name).is_some());
        self.peek(column)?;
        self.columns.named.get(&column).cloned().or_else(|| usual().map(ToString::to_string))
    }

    fn name(&self, column: Column) -> String {
        self.columns.named.get(&column).cloned().unwrap_or_else(|| column.to_string())
    }

    pub fn names(&self) -> Vec<String> {
        self.all.iter().map(|field| field.name.clone()).collect()
    }

    pub fn required(&self, column: Column) -> Result<&'a Value> {
        self.get(column).ok_or_else(|| {
            let name = self.name(column);
            let names = self.names();
            let fields = excerpt(format!("{names:?}"));
            let mend =
                format!("fill it in, or name the field that holds the {column} in data.columns");
            let is_unnamed = self.columns.named.is_empty()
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
            Value::Array(steps)
                if column == Column::Reasoning && steps.iter().all(Value::is_string) =>
            {
                Ok(Vec::from_iter(steps.iter().filter_map(Value::as_str)).join("\n"))
            }
            // Unlike a fraction or a truth value, a whole number has one spelling.
            Value::Number(number) if !number.is_f64() && column != Column::Text => {
                Ok(number.to_string())
            }
            other => Err(Error::new(
                format!("\"{}\" is not text: {}", self.name(column), excerpt(other)),
                "write it as a string, in quotes, and give each row an object of its own",
            )
            .in_case(column)),
        }
    }

    pub fn optional_text(&self, column: Column) -> Result<Option<String>> {
        let text = self.get(column).map(|_| self.text(column)).transpose()?;
        Ok(text.filter(|text| !text.is_empty()))
    }
}
