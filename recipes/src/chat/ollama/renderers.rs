//! Ollama's own code for the templates that write calls in another form than JSON.

#[derive(Clone, Copy)]
pub(crate) struct Renderer {
    /// The texts by which the template is known.
    marks: &'static [&'static str],
    pub name: &'static str,
    pub parser: &'static str,
    /// How it compares with a template, given that one's prompt for a user's turn alone.
    pub fit: fn(&str) -> RendererFit,
}

pub(crate) enum RendererFit {
    Same,
    /// The same, once Ollama is told not to think.
    WithoutThinking,
    Different,
}

/// The first that fits is taken. Plain `gemma4` would have Ollama choose by the model's name and size.
const RENDERERS: [Renderer; 6] = [
    Renderer {
        marks: &["<|im_start|>", "<parameter=", "<think>"],
        name: "qwen3.5",
        parser: "qwen3.5",
        fit: qwen,
    },
    Renderer {
        marks: &["<|im_start|>", "<parameter="],
        name: "qwen3-coder",
        parser: "qwen3-coder",
        fit: qwen,
    },
    Renderer {
        marks: &["<|turn>", "<|tool_call>", r"<|channel>thought\n<channel|>"],
        name: "gemma4-large",
        parser: "gemma4",
        fit: gemma,
    },
    Renderer {
        marks: &["<|turn>", "<|tool_call>"],
        name: "gemma4-small",
        parser: "gemma4",
        fit: gemma,
    },
    Renderer {
        marks: &["<function_calls>", "tools | tojson", "You are Olmo, a helpful AI"],
        name: "olmo3.1",
        parser: "olmo3",
        fit: |_| RendererFit::Same,
    },
    Renderer {
        marks: &["<function_calls>", "tools | tojson", "a helpful function-calling AI"],
        name: "olmo3",
        parser: "olmo3",
        fit: |_| RendererFit::Same,
    },
];

impl Renderer {
    pub fn of(template: &str) -> Option<Self> {
        RENDERERS.into_iter().find(|it| it.marks.iter().all(|mark| template.contains(mark)))
    }
}

/// Qwen3.8 starts with a system turn of its own, on how hard to reason.
fn qwen(prompt: &str) -> RendererFit {
    if prompt.starts_with("<|im_start|>system") {
        RendererFit::Different
    } else if prompt.trim_end().ends_with("</think>") {
        RendererFit::WithoutThinking
    } else {
        RendererFit::Same
    }
}

fn gemma(prompt: &str) -> RendererFit {
    if prompt.contains("<|think|>") { RendererFit::Same } else { RendererFit::WithoutThinking }
}
