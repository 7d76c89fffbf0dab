//! Tells a record's shape, and reads it into a row. `turns` finds its messages, `tokens` reads rows of ids,
//! `preference` rows for DPO and KTO, and `prompt` rows to answer. `nulls` undoes an export's padding, and
//! `unread` judges the fields that are left.

mod kind;
mod nulls;
pub(super) mod preference;
pub(super) mod prompt;
mod shape;
mod tokens;
mod turns;
mod unread;

pub(super) use self::tokens::Tokens;
pub(crate) use kind::Row;
