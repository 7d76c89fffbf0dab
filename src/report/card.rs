//! The `README.md` that goes with a result. It is made to be shared, so it holds no local path.

use rpipe_recipes::{
    ModelPath, ModelSection, Objective, Precision, Quantize, Recipe, SavedFile, Weights,
};
use serde_json::Value;

use super::text::{code_block, code_span, counted, figure, file_name, percent};
use crate::saved::history::{Evaluated, History};

pub(crate) const FILE: &str = "README.md";
/// The most evaluations that the table shows.
const MOST_ROWS: usize = 10;

/// What a folder holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FolderKind {
    /// A PEFT adapter.
    Adapter,
    /// A model whose every weight was trained.
    Model,
    /// A base model with an adapter added in.
    Merged,
}

/// How the model that training evaluated differs from the one that a card describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Gap {
    /// The weights were rounded when they were saved.
    Rounded,
    /// Training multiplied in fp8 or INT8.
    EightBits(Precision),
    /// Training quantised the base model.
    QuantizedBase(Quantize),
    /// The adapter is merged into weights that may be others.
    OtherBase,
}

impl Gap {
    /// For an adapter on its `base` as the files have that.
    pub fn of_adapter(recipe: &Recipe, base: &rpipe_engine::Model) -> Option<Self> {
        let was_published_so = base.packing().is_some() && !base.quantizes();
        match recipe.model.quantize {
            Quantize::None => Self::of_precision(recipe),
            quantize => (!was_published_so).then_some(Self::QuantizedBase(quantize)),
        }
    }

    pub fn of_precision(recipe: &Recipe) -> Option<Self> {
        let precision = recipe.train.precision;
        matches!(precision, Precision::Fp8 | Precision::Int8).then_some(Self::EightBits(precision))
    }

    fn of_training(self) -> String {
        match self {
            Self::Rounded => "before the weights were rounded for saving".into(),
            Self::EightBits(precision) => format!("with matmuls in {precision}"),
            Self::QuantizedBase(quantize) => format!("with the base model in {quantize}"),
            Self::OtherBase => "on a base model that is not known to be this one".into(),
        }
    }
}

/// All that a card says.
#[derive(Clone, Copy)]
pub(crate) struct ModelCard<'a> {
    pub kind: FolderKind,
    /// The one that training started from.
    pub model: &'a ModelSection,
    /// An adapter from elsewhere has none.
    pub recipe: Option<&'a Recipe>,
    pub history: &'a History,
    pub gap: Option<Gap>,
    pub is_multimodal: bool,
}

impl ModelCard<'_> {
    pub fn file(self) -> SavedFile {
        SavedFile { name: FILE.into(), contents: text(self).into() }
    }
}

pub(crate) fn checksum(card: &[u8]) -> u32 {
    crc::Crc::<u32>::new(&crc::CRC_32_ISCSI).checksum(card)
}

fn text(card: ModelCard) -> String {
    let ModelCard { kind, model, recipe, history, .. } = card;
    let base = model.path.to_string();
    let hub_name = matches!(model.path, ModelPath::Hub(_)).then_some(&*base);
    let name = code_span(file_name(&base));
    let sections = recipe.map(public_sections);
    let objective = recipe.map_or(Objective::Sft, |it| it.train.objective);
    // A hub name was checked when it was read, and has nothing that a link would misread.
    let source =
        hub_name.map_or(name.clone(), |hub| format!("[`{hub}`](https://huggingface.co/{hub})"));
    let (title, what) = match kind {
        FolderKind::Adapter => ("A LoRA adapter for", format!("A LoRA adapter for {source}")),
        FolderKind::Model => ("A fine-tune of", format!("A fine-tune of every weight of {source}")),
        FolderKind::Merged => ("A fine-tune of", format!("A LoRA adapter merged into {source}")),
    };

    let mut parts = vec![front_matter(kind, hub_name, objective), format!("# {title} {name}")];
    parts.push(match &sections {
        Some(sections) => {
            format!("{what}, trained with rpipe on {}{}.", data(sections), length(history))
        }
        None => format!("{what} with rpipe."),
    });
    parts.push(match model.weights {
        Weights::Checkpoint => "The licences of the base model and of the data still apply.".into(),
        Weights::Random => "**It started from random weights, and is only a benchmark.**".into(),
    });
    let mut code = usage(card, hub_name);
    if kind == FolderKind::Adapter && model.eos_token.is_some() {
        code = format!(
            "from transformers import GenerationConfig\n{code}\n# The base model would not stop at the \
             end of a turn.\nmodel.generation_config = GenerationConfig.from_pretrained(path)"
        );
    }
    parts.extend(["## Use".into(), code_block("python", &code)]);
    if let Some(system) = recipe.and_then(|recipe| recipe.data.system.as_ref()) {
        parts.push("Rows with no system prompt of their own were given this one:".into());
        parts.push(code_block("text", system));
    }
    let results = results(card);
    parts.extend((!results.is_empty()).then(|| format!("## Results\n\n{}", results.join("\n\n"))));
    parts.extend(sections.map(|it| format!("## Recipe\n\n{}", code_block("toml", &to_toml(&it)))));
    parts.join("\n\n") + "\n"
}

fn front_matter(kind: FolderKind, hub_name: Option<&str>, objective: Objective) -> String {
    // To the hub, a "merge" is a blend of several models.
    let (library, relation, tags) = match kind {
        FolderKind::Adapter => ("peft", "adapter", format!("rpipe, {objective}, lora")),
        FolderKind::Model | FolderKind::Merged => {
            ("transformers", "finetune", format!("rpipe, {objective}"))
        }
    };
    let base = hub_name.map_or_else(String::new, |name| {
        format!("base_model: {}\nbase_model_relation: {relation}\n", Value::from(name))
    });
    format!(
        "---\n{base}library_name: {library}\npipeline_tag: text-generation\ntags: [{tags}]\n---"
    )
}

/// The recipe without what belongs to the machine, and with files by their names.
fn public_sections(recipe: &Recipe) -> toml::Table {
    fn shorten(value: &mut toml::Value) {
        match value {
            // Every path in a recipe is absolute, so this finds them whatever their keys.
            toml::Value::String(path) if path.starts_with('/') => *path = file_name(path).into(),
            toml::Value::Array(items) => items.iter_mut().for_each(shorten),
            toml::Value::Table(source) => source.get_mut("path").into_iter().for_each(shorten),
            _ => {}
        }
    }
    let mut sections: toml::Table = recipe.to_toml().parse().unwrap_or_default();
    sections.retain(|name, _| name != "hardware" && name != "output");
    for reward in sections
        .iter_mut()
        .filter_map(|(_, it)| it.as_array_mut())
        .flatten()
        .filter_map(toml::Value::as_table_mut)
    {
        reward.remove("folder");
        reward.get_mut("command").into_iter().for_each(shorten);
    }
    let settings = sections.iter_mut().filter_map(|(_, keys)| keys.as_table_mut()).flatten();
    settings.filter(|(key, _)| *key != "system").for_each(|(_, value)| shorten(value));
    sections
}

/// With a line for each key, where the crate's writer would give inline tables sections of their own.
fn to_toml(sections: &toml::Table) -> String {
    let section = |name: &str, keys: &toml::Value| {
        let keys = keys.as_table().into_iter().flatten();
        format!("[{name}]\n{}", String::from_iter(keys.map(|(key, is)| format!("{key} = {is}\n"))))
    };
    let all = sections.iter().flat_map(|(name, keys)| match keys.as_array() {
        Some(list) => list.iter().map(|keys| section(&format!("[{name}]"), keys)).collect(),
        None => vec![section(name, keys)],
    });
    Vec::from_iter(all).join("\n")
}

fn data(sections: &toml::Table) -> String {
    let train = sections.get("data").and_then(|data| data.get("train"));
    let files = train.map_or(&[][..], |train| {
        train.as_array().map_or(std::slice::from_ref(train), Vec::as_slice)
    });
    match files.len() {
        1..=5 => {
            let name = |source: &toml::Value| {
                source.get("hub").or(source.get("path")).unwrap_or(source).as_str().map(code_span)
            };
            Vec::from_iter(files.iter().filter_map(name)).join(", ")
        }
        many => counted(many as u64, "file"),
    }
}

fn length(history: &History) -> String {
    history.loss.last.map_or_else(String::new, |last| {
        let tokens = counted(history.tokens, "token");
        format!(" for {} ({tokens})", counted(last.step, "step"))
    })
}

fn usage(
    ModelCard { kind, is_multimodal, model, .. }: ModelCard,
    hub_name: Option<&str>,
) -> String {
    let resize = if model.add_tokens.is_empty() {
        ""
    } else {
        "tokens = len(AutoTokenizer.from_pretrained(path))\n\
         base.resize_token_embeddings(max(tokens, base.get_input_embeddings().num_embeddings))\n"
    };
    let class = if is_multimodal { "AutoModelForImageTextToText" } else { "AutoModelForCausalLM" };
    let classes = format!("from transformers import {class}, AutoTokenizer");
    let (import, model) = match kind {
        // PEFT has no such class for multimodal models.
        FolderKind::Adapter if hub_name.is_some() && !is_multimodal => (
            "from peft import AutoPeftModelForCausalLM\nfrom transformers import AutoTokenizer"
                .into(),
            "model = AutoPeftModelForCausalLM.from_pretrained(path)".into(),
        ),
        FolderKind::Adapter => (
            format!("from peft import PeftModel\n{classes}"),
            format!(
                "base = {class}.from_pretrained(\"{}\")\n{resize}model = PeftModel.from_pretrained(base, path)",
                hub_name.unwrap_or("path/to/the/base/model")
            ),
        ),
        FolderKind::Model | FolderKind::Merged => {
            (classes, format!("model = {class}.from_pretrained(path)"))
        }
    };
    format!(
        "{import}\n\npath = \".\"  # this folder, or its name on the hub\n{model}\n\
         tokenizer = AutoTokenizer.from_pretrained(path)"
    )
}

/// Paragraphs of figures, each of which says what it was measured on.
fn results(ModelCard { kind, recipe, history, gap, .. }: ModelCard) -> Vec<String> {
    let mut parts = Vec::new();
    if let Some(own) = history.as_saved {
        let how = if kind == FolderKind::Model { "As saved" } else { "On the original base model" };
        let figures = figures(&own).into_iter().map(|(name, value)| (name.to_lowercase(), value));
        let mut figures = Vec::from_iter(figures.enumerate().map(|(at, (name, value))| {
            format!("the {name} {}{value}", if at == 0 { "is " } else { "" })
        }));
        let last = figures.pop_if(|_| own.reward.is_none()).map(|last| format!(" and {last}"));
        parts.push(format!("{how}, {}{}.", figures.join(", "), last.unwrap_or_default()));
    }
    let of_training =
        Vec::from_iter(training_loss(history).into_iter().chain(evaluations(history)));
    match gap {
        _ if of_training.is_empty() => {}
        Some(gap) if kind == FolderKind::Merged => {
            parts.push(format!("Training ran {}, so its figures are left out.", gap.of_training()));
        }
        Some(gap) => {
            parts.push(format!("The figures below are from training, {}.", gap.of_training()));
            parts.extend(of_training);
        }
        None => parts.extend(of_training),
    }
    if !history.evaluations.is_empty()
        && recipe.is_some_and(|it| it.data.evaluates_on_training_files())
    {
        parts.push("**The rows that were evaluated are the training rows.**".into());
    }
    if kind == FolderKind::Merged
        && (history.as_saved.is_some() || gap.is_none() && !parts.is_empty())
    {
        parts.push("This was measured with the adapter, before it was merged.".into());
    }
    parts
}

fn training_loss(history: &History) -> Option<String> {
    let (name, series) = match history.reward.last {
        Some(_) => ("reward", &history.reward),
        None => ("loss", &history.loss),
    };
    let [first, last] = [series.first?, series.last?]
        .map(|point| format!("{} at step {}", figure(point.figure), point.step));
    let both = if first == last { last } else { format!("{first}, and {last}") };
    Some(format!("The training {name} was {both}."))
}

/// A table of the first evaluation, the last, and some spread evenly between them.
fn evaluations(history: &History) -> Option<String> {
    let all = &history.evaluations;
    let last = all.len().checked_sub(1)?;
    let rows = all.len().min(MOST_ROWS);
    let rows = (0..rows).map(|row| all[row * last / (rows - 1).max(1)]).map(|it| {
        let before = if it.step == 0 { " (before training)" } else { "" };
        let cells = figures(&it).into_iter().map(|(_, value)| format!(" {value} |"));
        format!("\n| {}{before} |{}", it.step, String::from_iter(cells))
    });
    let names = Vec::from_iter(figures(&all[last]).into_iter().map(|(name, _)| name));
    let rule = "---|".repeat(1 + names.len());
    Some(format!("| Step | {} |\n|{rule}{}", names.join(" | "), String::from_iter(rows)))
}

/// Those that an evaluation's objective has, by name.
fn figures(it: &Evaluated) -> Vec<(&'static str, String)> {
    let loss = ("Held-out loss", figure(it.loss));
    match (it.reward, it.reward_accuracy) {
        (Some(_), _) => vec![("Held-out reward", figure(it.reward))],
        (_, Some(_)) => {
            let margin = it.reward_margin.map_or("not known".into(), |it| figure(Some(it)));
            vec![loss, ("Reward margin", margin), ("Reward accuracy", percent(it.reward_accuracy))]
        }
        _ => vec![
            loss,
            ("Perplexity", figure(it.perplexity)),
            ("Token accuracy", percent(it.accuracy)),
        ],
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use pulldown_cmark::{Event, Options, Parser};
    use serde_json::json;

    use super::*;

    const HUB_NAME: &str = "Qwen/Qwen3-1.7B";

    fn card(recipe: &Recipe, kind: FolderKind, lines: Vec<Value>) -> String {
        let history = &History::from_iter(lines);
        text(ModelCard {
            kind,
            model: &recipe.model,
            recipe: Some(recipe),
            history,
            gap: None,
            is_multimodal: false,
        })
    }

    fn ready_made() -> Recipe {
        Recipe::load("recipes/qwen3-1.7b-lora-1x3060.toml", &[]).unwrap()
    }

    #[test]
    fn each_kind_names_its_base_and_its_library() {
        for (kind, relation, library, loader) in [
            (FolderKind::Adapter, "adapter", "peft", "AutoPeftModelForCausalLM"),
            (FolderKind::Model, "finetune", "transformers", "AutoModelForCausalLM"),
            (FolderKind::Merged, "finetune", "transformers", "AutoModelForCausalLM"),
        ] {
            let card = card(&ready_made(), kind, Vec::new());
            let start = format!(
                "---\nbase_model: \"{HUB_NAME}\"\nbase_model_relation: {relation}\nlibrary_name: {library}\n"
            );
            assert!(card.starts_with(&start), "{card}");
            assert!(card.contains(&format!("model = {loader}.from_pretrained(path)")));
            assert!(card.contains("with rpipe on `train.jsonl`.") && !card.contains("## Results"));
        }
    }

    #[test]
    fn an_adapter_with_its_own_end_token_is_loaded_with_its_generation_config() {
        let mut recipe = ready_made();
        assert!(!card(&recipe, FolderKind::Adapter, Vec::new()).contains("GenerationConfig"));
        recipe.model.eos_token = Some("<|im_end|>".into());
        assert!(
            card(&recipe, FolderKind::Adapter, Vec::new())
                .contains("GenerationConfig.from_pretrained")
        );
    }

    #[test]
    fn the_results_have_the_first_and_the_last_figures_however_long_the_run() {
        let mut lines = vec![json!({ "step": 0, "eval_loss": 3.0, "eval_accuracy": 0.25 })];
        for step in 1..=500 {
            lines.push(json!({ "step": step, "loss": (step < 500).then_some(2.5), "tokens": 10 }));
            lines.push(json!({ "step": step, "eval_loss": 1.0, "eval_perplexity": 2.75 }));
        }
        let card = card(&ready_made(), FolderKind::Adapter, lines);
        for part in [
            "for 500 steps (5,000 tokens)",
            "2.500 at step 1, and not finite at step 500",
            "| 0 (before training) | 3.000 | not finite | 25.0% |",
            "| 500 | 1.000 | 2.750 |",
        ] {
            assert!(card.contains(part), "{part} in {card}");
        }
        assert_eq!(card.matches("\n| ").count(), 1 + MOST_ROWS);
    }

    #[test]
    fn users_text_stays_text_and_no_local_path_is_given() {
        let folder = tempfile::Builder::new().prefix("private").tempdir().unwrap();
        let render = |name: &str| {
            let base = folder.path().join(name);
            fs::create_dir(&base).unwrap();
            let path = toml::Value::from(name);
            let system = toml::Value::from(format!("/no/{name}"));
            let text = format!(
                "model = {{ path = {path}, chat_template = {path}, template_args = {{ a = {path} }} }}
                data = {{ train = [{path}, 'b.jsonl'], system = {system} }}
                lora.from = {path}
                hardware.offload_dir = {path}
                output.dir = {path}"
            );
            fs::write(folder.path().join("recipe.toml"), text).unwrap();
            let recipe = Recipe::load(folder.path().join("recipe.toml"), &[]).unwrap();
            card(&recipe, FolderKind::Adapter, Vec::new())
        };
        // The structure of a card, and the text that it shows.
        let parse = |card: &str| {
            let mut structure = Vec::new();
            let mut shown = String::new();
            for event in Parser::new_ext(card, Options::all()) {
                match event {
                    Event::Text(text) | Event::Code(text) => shown += &text,
                    other => structure.push(other.into_static()),
                }
            }
            (structure, shown)
        };
        let plain = render("plain");
        for name in
            ["`<img src=x>` [a](b) *c* | $d$ ``", "x\n---\nlicense: y\n```\n````\n\n# z\n<b>"]
        {
            let card = render(name);
            let (structure, shown) = parse(&card);
            assert_eq!(structure, parse(&plain).0, "{card}");
            assert_eq!(card.split("\n---\n").next(), plain.split("\n---\n").next());
            assert!(shown.contains(&format!("/no/{name}")), "{card}");
            assert!(
                shown.contains(&format!("on {}, b.jsonl", name.replace('\n', "\\n"))),
                "{card}"
            );
            assert!(!card.contains("private") && !card.contains("base_model"), "{card}");
        }
        assert!(!render("a\u{1b}[2J\r\u{202e}b").contains(['\u{1b}', '\r', '\u{202e}']));
    }
}
