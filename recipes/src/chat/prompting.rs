//! A chat as the prompt for the assistant's next turn.

use super::capabilities::Capabilities;
use super::template::{Ending, Sources, Template, variable};
use super::{Chat, Message, python};
use crate::tokenizer::Tokenizer;
use crate::{Error, ModelSection, Result};

/// A model's templates, if it has any.
pub(crate) struct PromptFormat {
    default: Option<ProbedTemplate>,
    tool_use: Option<ProbedTemplate>,
}

struct ProbedTemplate {
    template: Template,
    capabilities: Capabilities,
}

impl PromptFormat {
    pub fn new(
        sources: Option<&Sources>,
        model: &ModelSection,
        tokenizer: &Tokenizer,
    ) -> Result<Self> {
        let Some(Sources { origin, default, tool_use }) = sources else {
            return Ok(Self { default: None, tool_use: None });
        };
        let probe = |source: &String| -> Result<_> {
            let template = Template::new(source, origin, model, tokenizer)?;
            Ok(ProbedTemplate { capabilities: Capabilities::of(&template, source), template })
        };
        Ok(Self {
            default: Some(probe(default)?),
            tool_use: tool_use.as_ref().map(probe).transpose()?,
        })
    }

    pub fn has_template(&self) -> bool {
        self.default.is_some()
    }

    /// With no template, a system prompt and one turn are joined as they are in training.
    pub fn encode(&self, chat: &Chat, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        match &chat.messages[..] {
            _ if self.has_template() => tokenizer.ids(&self.render(chat, Ending::Prompting)?, true),
            [prompt] if chat.tools.is_none() => tokenizer.starting_ids(&prompt.content),
            [system, prompt] if system.role == "system" && chat.tools.is_none() => {
                tokenizer.starting_ids(&format!("{}\n\n{}", system.content, prompt.content))
            }
            _ => Err(no_template()),
        }
    }

    /// The text of a chat's prompt.
    pub fn prompt(&self, chat: &Chat) -> Result<String> {
        self.render(chat, Ending::Prompting)
    }

    /// The text that `answer` adds to the prompt of `chat`.
    pub fn answer(&self, mut chat: Chat, answer: Message) -> Result<String> {
        let prompt = self.render(&chat, Ending::Prompting)?;
        chat.messages.push(answer);
        let whole = self.render(&chat, Ending::Closed)?;
        let shared = whole.chars().zip(prompt.chars()).take_while(|(a, b)| a == b).count();
        Ok(whole.chars().skip(shared).collect())
    }

    fn render(&self, chat: &Chat, ending: Ending) -> Result<String> {
        let probed =
            self.tool_use.as_ref().filter(|_| chat.tools.is_some()).or(self.default.as_ref());
        let ProbedTemplate { template, capabilities } = probed.ok_or_else(no_template)?;
        let messages = capabilities.suit(&chat.messages);
        let messages = Vec::from_iter(messages.iter().map(|it| variable(it, &it.content)));
        template.render(&messages, chat.tools.as_ref().map(python::from_json).as_ref(), ending)
    }
}

fn no_template() -> Error {
    Error::new(
        "the prompt is a chat, and there is no chat template to render it",
        "use the model's instruct version, or a run that has a model.chat_template",
    )
}
