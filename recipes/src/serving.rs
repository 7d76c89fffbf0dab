//! What llama.cpp and Ollama need beside a model's weights, to prompt it as training did.

use std::path::Path;

use serde_json::json;

use crate::chat::ollama::renderers::{Renderer, RendererFit};
use crate::chat::ollama::{CallTags, OllamaTemplate, literal};
use crate::chat::{Chat, Message, Sources};
use crate::prompt::on_deep_stack;
use crate::{GgufVocabulary, ModelSection, Prompter, Result, Warning};

/// The usual tags of a call, by a token that shows that the model knows them.
const CALL_TAGS: [(&str, CallTags); 2] = [
    ("<tool_call>", CallTags { open: "<tool_call>\n", close: "\n</tool_call>" }),
    ("<|tool_call|>", CallTags { open: "<|tool_call|>", close: "" }),
];
/// The generation config's keys, with Ollama's names for them, and what holds where it says nothing.
const SAMPLING: [(&str, &str, Option<f64>); 4] = [
    ("temperature", "temperature", None),
    ("top_k", "top_k", None),
    ("top_p", "top_p", None),
    ("repetition_penalty", "repeat_penalty", Some(1.0)),
];
const USE_LLAMA_SERVER: &str =
    "serve the file with llama-server, which reads the model's own template";

/// A model's tokenizer, template and stop tokens.
pub struct Serving {
    /// The tokenizer.
    pub vocabulary: GgufVocabulary,
    /// The Jinja templates, each with the name of its key, and with the run's `template_args` set in it.
    pub templates: Vec<(&'static str, String)>,
    /// The tokens that end an answer, with the tokenizer's EOS first.
    pub ends: Vec<u32>,
    /// All of a Modelfile but the line that names the weights.
    pub modelfile: String,
    /// The code of Ollama's own that the Modelfile names in place of a template, if any.
    pub renderer: Option<&'static str>,
    /// What Ollama will do otherwise than the model's template.
    pub warnings: Vec<Warning>,
}

impl Serving {
    /// The folders are as for [`Prompter::open`]. The model's tables have so many `rows`.
    pub fn new(
        model: &ModelSection,
        folder: &Path,
        model_folder: &Path,
        rows: usize,
        system: Option<&str>,
    ) -> Result<Self> {
        let prompter = &Prompter::open(model, folder, model_folder)?;
        let sources = Sources::find(model, folder)?;
        let chat = Chat { messages: vec![Message::new("user", "Hello")], tools: None };
        let prompt = sources
            .as_ref()
            .map(|_| on_deep_stack(|| prompter.format.prompt(&chat)))
            .transpose()?;
        let mut ends = Vec::from_iter(prompter.tokenizer.eos);
        ends.extend(prompter.ends().iter().filter(|id| Some(**id) != prompter.tokenizer.eos));
        ends.retain(|id| (*id as usize) < rows);
        let mut serving = Self {
            vocabulary: prompter.tokenizer.for_gguf(rows, prompt.as_deref())?,
            templates: sources.as_ref().map(|it| templates(it, model)).unwrap_or_default(),
            ends,
            modelfile: String::new(),
            renderer: None,
            warnings: Vec::new(),
        };
        match sources.as_ref().zip(prompt) {
            Some((sources, prompt)) => on_deep_stack(|| {
                serving.add_chat_format(model, prompter, sources, &prompt, system);
                Ok(())
            })?,
            None => serving.add_plain_format(system),
        }
        serving.add_parameters(prompter);
        Ok(serving)
    }

    fn add_template(&mut self, template: &str) {
        self.modelfile += &format!("TEMPLATE \"\"\"{template}\"\"\"\n");
    }

    /// As in training, a blank line follows the system prompt.
    fn add_plain_format(&mut self, system: Option<&str>) {
        let own = system.map(|text| literal(text) + "\n\n").unwrap_or_default();
        self.add_template(&format!("{{{{ if .System }}}}{{{{ .System }}}}\n\n{{{{ else }}}}{own}{{{{ end }}}}{{{{ .Prompt }}}}"));
    }

    fn add_chat_format(
        &mut self,
        model: &ModelSection,
        prompter: &Prompter,
        sources: &Sources,
        prompt: &str,
        system: Option<&str>,
    ) {
        if let Some(renderer) = Renderer::of(&sources.default) {
            self.warn_of_renderer((renderer.fit)(prompt), model);
            return self.add_renderer(renderer, system);
        }
        let knows = |token: &str| prompter.tokenizer.inner.token_to_id(token).is_some();
        let template = OllamaTemplate {
            format: &prompter.format,
            system,
            start: &prompter.spell(self.vocabulary.start.as_slice()),
            call_tags: CALL_TAGS
                .into_iter()
                .find(|(token, _)| knows(token))
                .map(|(_, tags)| tags)
                .unwrap_or_default(),
        };
        let Some(template) = template.make() else {
            return self
                .warn("the chat template cannot be written for Ollama, so the Modelfile has none");
        };
        self.add_template(&template.text);
        if !template.is_exact {
            self.warn("the chat template treats turns by their place, so Ollama's prompts will differ from it after the first");
        }
        if template.lacks_tools {
            self.warn("the chat template's form of tools cannot be written for Ollama, so the Modelfile takes none");
        }
    }

    fn warn_of_renderer(&mut self, fit: RendererFit, model: &ModelSection) {
        match fit {
            RendererFit::Same => {}
            RendererFit::WithoutThinking => self.warnings.push(Warning::new(
                "the chat template turns thinking off, but Ollama turns it on",
                "pass --think=false to ollama run, or \"think\": false to its API",
            )),
            RendererFit::Different => self.warn(
                "Ollama's own code for this template leaves out its system turn, so its prompts will differ",
            ),
        }
        if model.template_args.keys().any(|key| key != "enable_thinking") {
            self.warn("Ollama's own code for this template reads none of the run's template_args");
        }
    }

    fn add_renderer(&mut self, renderer: Renderer, system: Option<&str>) {
        let Renderer { name, parser, .. } = renderer;
        self.renderer = Some(name);
        self.add_template("{{ .Prompt }}");
        self.modelfile += &format!("RENDERER {name}\nPARSER {parser}\n");
        match system {
            Some(text) if text.contains("\"\"\"") || text.ends_with('"') => {
                self.warnings.push(Warning::new(
                    "a Modelfile cannot hold the quotes of the run's system prompt, so it has none",
                    "send it with each chat",
                ))
            }
            Some(text) => self.modelfile += &format!("SYSTEM \"\"\"{text}\"\"\"\n"),
            None => {}
        }
    }

    fn add_parameters(&mut self, prompter: &Prompter) {
        let stops = self.ends.iter().map(|id| prompter.spell(&[*id]));
        for stop in stops.filter(|it| !it.trim().is_empty() && !it.contains(['"', '\n', '\r'])) {
            self.modelfile += &format!("PARAMETER stop \"{stop}\"\n");
        }
        for (key, name, default) in SAMPLING {
            let greedy = (key == "temperature" && prompter.is_greedy()).then_some(0.0);
            if let Some(value) = greedy.or(prompter.setting(key)).or(default) {
                self.modelfile += &format!("PARAMETER {name} {value}\n");
            }
        }
    }

    fn warn(&mut self, problem: &str) {
        self.warnings.push(Warning::new(problem, USE_LLAMA_SERVER));
    }
}

fn templates(sources: &Sources, model: &ModelSection) -> Vec<(&'static str, String)> {
    let settings = model
        .template_args
        .iter()
        .map(|(name, value)| format!("{{%- set {name} = {} %}}", json!(value)));
    let settings = String::from_iter(settings);
    let all = [
        ("chat_template", Some(&sources.default)),
        ("chat_template.tool_use", sources.tool_use.as_ref()),
    ];
    all.into_iter().filter_map(|(key, text)| Some((key, format!("{settings}{}", text?)))).collect()
}
