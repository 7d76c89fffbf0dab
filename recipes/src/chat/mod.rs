//! Chats to text with loss tokens.
//!
//! `messages` puts a row in the form that templates read, with its `parts`, its `tools` and its
//! `marks`, and `capabilities` in that of the template at hand. `template` renders it with the help of
//! `python`. `targets` finds the assistant's turns in a `marked` render, each up to one of the template's
//! `end_markers`, and `examples` sees that each is trained once, with its reasoning. `prompting` renders a chat
//! that is to be answered, and `ollama` turns such prompts into a template of its own.

mod capabilities;
mod end_markers;
mod examples;
mod marked;
mod marks;
mod message;
mod messages;
pub(crate) mod ollama;
mod parts;
mod prompting;
mod python;
mod targets;
mod template;
pub(crate) mod tools;

use crate::json::parsed;
pub(crate) use examples::Rendered;
pub(crate) use marks::{MarkKey, as_flag};
pub(crate) use message::Message;
pub(crate) use messages::{Chat, REASONING_FIELDS};
pub(crate) use parts::system_text;
pub(crate) use prompting::PromptFormat;
pub(crate) use targets::{Omission, TurnFormat};
pub(crate) use template::{PROCESSOR_TEMPLATE, STACK_BYTES, Sources, TEMPLATE_FILES};
