//! All that there is to say about one key of a recipe, and the pieces that keys are made of.

use std::ops::RangeInclusive;

use toml::{Table, Value};

use super::values::{Length, Method, Objective};
use crate::Result;
use crate::toml_file::Setting;

/// Far above any real use, and low enough that the product of two such counts cannot overflow.
pub(super) const COUNT: RangeInclusive<i64> = 1..=1_000_000_000;

/// A key of the section `S`. Keys are read and written in the order of their section's table.
pub(super) struct Key<S> {
    pub name: &'static str,
    /// What TRL, PEFT, Axolotl, LLaMA-Factory and Unsloth call it.
    pub other_names: &'static [&'static str],
    /// Checks the user's value, and puts it in place of the default.
    pub read: fn(&mut S, &Setting) -> Result<()>,
    /// What a saved recipe says, if anything.
    pub write: fn(&S) -> Option<Value>,
    /// Holds the user's value against other keys, once all are read.
    pub check: fn(&S, &Setting, &JobKind) -> Result<()>,
    /// What to tell a user who leaves it out, if it has no default.
    pub if_missing: Option<&'static str>,
    pub rival: Option<Rival>,
    /// Whether `--set` can change one entry of it, and keep the others.
    pub is_table: bool,
    /// Files may move and be read in another way, as a checkpoint knows them by their tokens. The
    /// run itself judges its length, which takes the data.
    pub may_change_on_resume: bool,
}

impl<S> Key<S> {
    /// For the fields that a key has no need of.
    pub const PLAIN: Self = Self {
        name: "",
        other_names: &[],
        read: |_, _| Ok(()),
        write: |_| None,
        check: |_, _, _| Ok(()),
        if_missing: None,
        rival: None,
        is_table: false,
        may_change_on_resume: false,
    };
}

/// An earlier key of the section that says the same thing in another way. Overriding either removes
/// the other.
#[derive(Clone, Copy)]
pub(super) enum Rival {
    /// A file may not have both.
    ConflictsWith(&'static str),
    WinsOver(&'static str),
}

impl Rival {
    pub fn name(self) -> &'static str {
        let (Self::ConflictsWith(name) | Self::WinsOver(name)) = self;
        name
    }
}

/// What keys of other sections depend on.
pub(super) struct JobKind {
    pub method: Method,
    pub objective: Objective,
    pub length: Length,
    pub has_held_out_rows: bool,
    pub keeps_checkpoints: bool,
}

pub(super) fn set<T>(field: &mut T, value: Result<T>) -> Result<()> {
    *field = value?;
    Ok(())
}

pub(super) fn set_some<T>(field: &mut Option<T>, value: Result<T>) -> Result<()> {
    set(field, value.map(Some))
}

// The engine holds these as f32, where the number must not turn into zero or infinity.
pub(super) fn positive(setting: &Setting) -> Result<f64> {
    setting
        .number("a number above 0, between 2e-38 and 3e38", |x| x > 0.0 && (x as f32).is_normal())
}

pub(super) fn not_negative(setting: &Setting) -> Result<f64> {
    setting.number("a number, 0 or more, up to 3e38", |x| x >= 0.0 && (x as f32).is_finite())
}

pub(super) fn is_share(x: f64) -> bool {
    (0.0..1.0).contains(&(x as f32))
}

pub(super) fn text(value: impl ToString) -> Option<Value> {
    Some(value.to_string().into())
}

pub(super) fn list(items: impl IntoIterator<Item = impl ToString>) -> Option<Value> {
    Some(Value::Array(items.into_iter().filter_map(text).collect()))
}

pub(super) fn table(table: Table) -> Option<Value> {
    (!table.is_empty()).then_some(Value::Table(table))
}

pub(super) fn whole(value: impl TryInto<i64>) -> Option<Value> {
    Some(value.try_into().unwrap_or(i64::MAX).into())
}

/// Writes 32 rather than 32.0, as a person would.
pub(super) fn number(value: f64) -> Option<Value> {
    if value == f64::from(value as i32) { whole(value as i32) } else { Some(value.into()) }
}
