//! Chats to text with targets. `messages` puts a row in the form that templates read, `template`
//! renders it with the help of `python`, and `targets` finds the assistant's turns in the result.

mod messages;
mod python;
mod targets;
mod template;

pub(crate) use messages::{Chat, Message, tools};
pub(crate) use targets::{Format, Loss};
pub(crate) use template::{Ending, Sources, TEMPLATE_FILES, Template, variable};
