//! LoRA adapters in PEFT's files.

use std::collections::BTreeSet;
use std::path::Path;

use rpipe_offload::Disk;
use serde_json::json;

use super::config::{PATTERNS, PeftConfig, TOKEN_INDICES};
use super::lora::{self, Lora, Tables, TargetModules, TokenRows};
use crate::arch::Architecture;
use crate::arch::names::{TensorNames, weight_of};
use crate::error::{Error, Result, read_json};
use crate::families::names::{
    EMBEDDING_MODULE, GATE_UP_PATTERN, HEAD_MODULE, IN_EXPERTS, ends_with, holds_experts,
    is_one_expert,
};
use crate::weights::checkpoint::Checkpoint;
use crate::weights::export::{self, Exported, ValueSource};
use crate::weights::folder::Folder;
use crate::weights::layout::rename_all;
use crate::weights::source::WeightSource;

const CONFIG: &str = "adapter_config.json";
pub(crate) const WEIGHTS: &str = "adapter_model.safetensors";

/// The older file of an adapter's weights.
const PICKLE: &str = "adapter_model.bin";
/// More than any tokenizer gains, and few enough that a wrong config cannot exhaust the memory.
const MOST_ADDED_ROWS: usize = 1 << 20;
const MERGE_IN_PEFT: &str =
    "use a plain LoRA adapter, or merge this one with PEFT's merge_and_unload and use that model";

/// How PEFT is to find the model that an adapter belongs to.
#[derive(Clone, Debug, Default)]
pub struct Base {
    /// Its hub name, or its folder.
    pub name_or_path: String,
    /// Its revision on the hub, unless that is the default one.
    pub revision: Option<String>,
}

/// What an adapter is on, as PEFT's config says it.
pub(crate) struct PeftTargets {
    pub modules: Vec<String>,
    pub parameters: Vec<String>,
    /// Whether its embedding and its LM head are one tensor.
    pub shares_table: bool,
}

/// An adapter to continue from.
pub struct Adapter {
    /// Its rank.
    pub rank: usize,
    /// Its alpha.
    pub alpha: f64,
    /// The modules that it has tensors for.
    pub targets: TargetModules,
    /// The tables that it holds whole.
    pub tables: Tables,
    /// Whether it is rsLoRA's.
    pub use_rslora: bool,
    /// Whether it is DoRA's.
    pub use_dora: bool,
    /// The tokens that it has rows for.
    pub token_rows: Option<TokenRows>,
    doubles_fused: bool,
    pub(crate) tensors: Checkpoint,
}

impl Adapter {
    /// Opens a folder that PEFT or rpipe saved, for a model of this architecture.
    pub fn open(folder: &Path, arch: &Architecture) -> Result<Self> {
        let path = folder.join(CONFIG);
        let config = read_json(&path, "set lora.from to an adapter's folder, such as RUN/adapter")?;
        let refuse =
            |problem: String| Error::setup(format!("{} {problem}", path.display()), MERGE_IN_PEFT);
        if config["peft_type"].is_null() {
            let problem = format!("{} has no peft_type", path.display());
            return Err(Error::setup(
                problem,
                r#"if it is LoRA's, add "peft_type": "LORA", which PEFT needs too"#,
            ));
        }
        let settings = PeftConfig(&config);
        let doubles_fused = settings.doubles_fused();
        if let Some((key, value)) = settings.other_maths() {
            return Err(refuse(format!("sets {key} to {value}, which rpipe does not support")));
        }
        let rank = config["r"].as_u64().filter(|rank| (1..1 << 20).contains(rank));
        let (Some(rank), Some(alpha)) = (rank, config["lora_alpha"].as_f64()) else {
            return Err(refuse("does not give r and lora_alpha as positive numbers".into()));
        };
        let mut tensors = open_tensors(folder, &settings)?;
        keep_text_model(&mut tensors, &arch.names, folder)?;
        let modules: BTreeSet<_> = tensors.names().filter_map(lora::module_of).collect();
        if modules.is_empty() {
            return Err(refuse("targets no module that has LoRA tensors".into()));
        }
        let plain = modules.iter().filter(|it| !doubles_fused && !is_of_experts(it));
        let rank_of = |module: &&str| {
            let a = lora::tensor_names(module).a;
            tensors.tensors.get(&a)?.shape.first().copied()
        };
        if let Some(found) = plain.filter_map(rank_of).find(|it| *it as u64 != rank) {
            let problem =
                format!("{} gives r as {rank}, and a tensor has rank {found}", path.display());
            return Err(Error::setup(problem, "use the config that was saved with these tensors"));
        }
        if modules.iter().any(|module| is_one_expert(module)) {
            return Err(Error::setup(
                format!(
                    "{} has tensors for each expert apart, as transformers 4 had them",
                    folder.display()
                ),
                "load it with PEFT under transformers 5 and save it again, which stacks them",
            ));
        }
        let parameters: Vec<String> =
            serde_json::from_value(config["target_parameters"].clone()).unwrap_or_default();
        let parameters =
            TargetModules::Named(parameters.iter().map(|it| arch.names.own(it)).collect());
        let targets = TargetModules::Named(
            modules.into_iter().map(|it| lora::held_by(it, &parameters)).collect(),
        );
        let embedding = table(&tensors, EMBEDDING_MODULE).is_some();
        let head = table(&tensors, HEAD_MODULE).is_some();
        // Under LoRA, the head's own weights are a frozen copy of the model's.
        let head = head && !targets.include(HEAD_MODULE);
        let tied = embedding && head && config["ensure_weight_tying"] == true;
        let tables = Tables { embedding, head, tied };
        let token_rows = (settings.token_rows())
            .map(|rows| TokenRows { of_head: rows.of_head && !arch.head.is_tied, ..rows });
        let ids = token_rows.as_ref().map_or(&[][..], |rows| &rows.ids);
        if let Some(id) = ids.iter().find(|id| **id as usize >= arch.vocabulary + MOST_ADDED_ROWS) {
            let count = arch.vocabulary;
            return Err(refuse(format!("names the token {id}, and the model has {count}")));
        }
        Ok(Self {
            rank: rank as usize,
            alpha,
            targets,
            tables,
            use_rslora: config["use_rslora"] == true,
            use_dora: config["use_dora"] == true,
            token_rows,
            doubles_fused,
            tensors,
        })
    }

    /// Its shape, with no dropout.
    pub fn lora(&self) -> Lora {
        Lora {
            targets: self.targets.clone(),
            tables: self.tables,
            use_rslora: self.use_rslora,
            use_dora: self.use_dora,
            token_rows: self.token_rows.clone(),
            doubles_fused: self.doubles_fused,
            ..Lora::new(self.rank, self.alpha)
        }
    }

    /// Refuses tables for another vocabulary than the model's.
    pub fn check_vocabulary(&self, vocabulary: usize) -> Result<()> {
        let head_b = lora::tensor_names(HEAD_MODULE).b;
        let tables = [EMBEDDING_MODULE, HEAD_MODULE].map(|module| table(&self.tensors, module));
        let names = tables.into_iter().flatten().chain([&*head_b]);
        let mut rows = names.filter_map(|name| self.tensors.tensors.get(name)?.shape.first());
        let Some(rows) = rows.find(|rows| **rows != vocabulary) else { return Ok(()) };
        Err(Error::setup(
            format!(
                "the adapter was trained with a resized vocabulary of {rows} tokens, and the model has {vocabulary}"
            ),
            format!(
                "in transformers, call resize_token_embeddings({rows}) on the model, save it with the \
                 adapter's tokenizer, and use that folder as the base"
            ),
        ))
    }

    /// Refuses a frozen copy of the head that is not the one in `base`.
    pub(crate) fn check_frozen_head(&self, base: &Checkpoint, names: &TensorNames) -> Result<()> {
        let own = lora::whole_name(names.head);
        let of_base = if base.holds(names.head) { names.head } else { names.embedding };
        if self.tables.head
            || !self.tensors.holds(&own)
            || self.tensors.agrees(&own, base, of_base)?
        {
            return Ok(());
        }
        Err(Error::setup(
            format!("the adapter's LoRA is on an {HEAD_MODULE} of its own, not on the model's"),
            MERGE_IN_PEFT,
        ))
    }

    /// Its file of tensors.
    pub fn tensors(&self) -> &Checkpoint {
        &self.tensors
    }
}

/// The name under which `tensors` hold the weight of a table's `module` whole.
fn table<'a>(tensors: &'a Checkpoint, module: &str) -> Option<&'a str> {
    let weight = weight_of(module);
    tensors.names().find(|name| ends_with(name, &weight))
}

fn is_of_experts(holder: &str) -> bool {
    holds_experts(holder) || holder.contains(IN_EXPERTS)
}

/// An adapter's file, open for reading. What it holds whole goes by its name in the model.
pub(crate) fn open_source(tensors: &Checkpoint, disk: &Disk) -> Result<WeightSource> {
    WeightSource::of_files(tensors, disk, lora::own_name)
}

/// The adapter's tensors that PEFT would load, each under one name.
fn open_tensors(folder: &Path, config: &PeftConfig) -> Result<Checkpoint> {
    if !folder.join(WEIGHTS).exists() && folder.join(PICKLE).exists() {
        return Err(Error::setup(
            format!(
                "{} has its weights in {PICKLE}, a pickle, which can run code",
                folder.display()
            ),
            format!(
                "if you trust it, load it with PEFT and call save_pretrained, which writes {WEIGHTS}"
            ),
        ));
    }
    let mut tensors = Checkpoint::of_files(folder, &[folder.join(WEIGHTS)])?;
    if tensors.names().any(|name| name.contains(".lora_embedding_")) {
        let problem = "has LoRA on the embedding, which rpipe does not support";
        return Err(Error::setup(format!("{} {problem}", folder.display()), MERGE_IN_PEFT));
    }
    let is_target = config.module_test();
    tensors.tensors.retain(|name, _| match lora::module_of(name) {
        Some(module) => is_target(module) || is_of_experts(module) || lora::is_parameter(module),
        // With `save_embedding_layers`, PEFT writes a table that it saves whole two more times.
        None => !name.contains(".modules_to_save.") && !name.contains(".original_module."),
    });
    let names = Vec::from_iter(tensors.names().map(String::from));
    for name in names.iter().filter(|name| lora::module_of(name).is_none()) {
        tensors.rename(name, &name.replace(".base_layer.", "."));
    }
    let is_held = |module: &str| tensors.names().any(|name| name.contains(&format!("{module}.")));
    let mut tables = config
        .modules_to_save()
        .filter(|it| ends_with(it, EMBEDDING_MODULE) || ends_with(it, HEAD_MODULE));
    match tables.find(|module| !is_held(module)) {
        Some(module) => Err(Error::setup(
            format!(
                "{} lacks {module}, which its {CONFIG} has in modules_to_save",
                folder.display()
            ),
            "save the adapter again; PEFT cannot load it either",
        )),
        None => Ok(tensors),
    }
}

/// Gives the tensors the model's own prefixes. Those on carried modules must change nothing, as when
/// PEFT has trained on text alone and left their B at zero.
fn keep_text_model(tensors: &mut Checkpoint, names: &TensorNames, folder: &Path) -> Result<()> {
    let is_carried = |name: &str| lora::without_prefix(name).is_some_and(|it| names.is_carried(it));
    let is_idle = |name: &str| {
        let b = lora::module_of(name).and_then(|it| tensors.tensors.get(&lora::tensor_names(it).b));
        b.is_some_and(|b| tensors.mapped(b).iter().all(|byte| *byte == 0))
    };
    if let Some(name) = tensors.names().find(|name| is_carried(name) && !is_idle(name)) {
        return Err(Error::setup(
            format!("{} changes more than the text model: it holds {name}", folder.display()),
            "merge it with PEFT's merge_and_unload, and use that model",
        ));
    }
    tensors.tensors.retain(|name, _| !is_carried(name));
    rename_all(&mut tensors.tensors, |name| match lora::without_prefix(name) {
        Some(inner) => lora::whole_name(&names.own(inner)),
        None => name.into(),
    });
    Ok(())
}

/// Writes an adapter's two files.
pub(crate) fn write<Key>(
    folder: &Folder,
    lora: &Lora,
    targets: &PeftTargets,
    tensors: &[Exported<Key>],
    values: &mut dyn ValueSource<Key>,
    base: &Base,
) -> Result<()> {
    let Lora { rank, alpha, dropout, tables, .. } = *lora;
    let PeftTargets { modules, parameters, shares_table } = targets;
    let number = |it: f64| if it.fract() == 0.0 { json!(it as i64) } else { json!(it) };
    let mut config = json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name_or_path,
        "revision": base.revision,
        "r": rank,
        "lora_alpha": number(alpha),
        "lora_dropout": dropout,
        "target_modules": modules,
        "bias": "none",
        "inference_mode": true,
    });
    for (key, is_on) in [("use_rslora", lora.use_rslora), ("use_dora", lora.use_dora)] {
        if is_on {
            config[key] = true.into();
        }
    }
    if let Some(TokenRows { ids, of_head }) = &lora.token_rows {
        config[TOKEN_INDICES] =
            if *of_head { json!({ EMBEDDING_MODULE: ids, HEAD_MODULE: ids }) } else { json!(ids) };
    }
    if !parameters.is_empty() {
        config["target_parameters"] = json!(parameters);
    }
    if lora.doubles_fused {
        for (key, value) in PATTERNS.into_iter().zip([rank as f64, alpha]) {
            config[key] = json!({ GATE_UP_PATTERN: number(2.0 * value) });
        }
    }
    if !tables.modules().is_empty() {
        config["modules_to_save"] = json!(tables.modules());
    }
    if *shares_table {
        config["ensure_weight_tying"] = true.into();
    }
    export::write_tensors(folder, WEIGHTS, tensors, values)?;
    folder.put(CONFIG, format!("{config:#}\n"))
}
