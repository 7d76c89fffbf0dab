//! Chats to text with targets. `messages` puts a row in the form that templates read, `habits` in
//! that of the one at hand, `template` renders it with the help of `python`, and `targets` finds
//! the assistant's turns in the result, each up to one of the template's `closers`.

mod closers;
mod habits;
mod messages;
mod python;
mod targets;
mod template;

pub(crate) use messages::{Chat, Message, parsed, tools};
pub(crate) use targets::{Format, Loss};
pub(crate) use template::{Ending, Sources, TEMPLATE_FILES, Template, variable};
