//! The modules that an adapter is on, as a recipe names them and as PEFT does.

use std::collections::BTreeSet;

use super::Model;
use crate::adapters::files::PeftTargets;
use crate::adapters::lora::{self, Lora, TargetModules};
use crate::arch::names::weight_of;
use crate::error::{Error, Result};
use crate::families::names::{
    ATTENTION_MODULES, GATE_UP, HEAD_MODULE, ends_with, is_router, last_part, unfused_names,
    within_feed_forward,
};

impl Model {
    /// The modules that can take an adapter.
    fn projections(&self) -> impl Iterator<Item = &str> + Clone {
        self.units.iter().flat_map(|unit| &unit.weights().modules).map(String::as_str)
    }

    fn is_adapted(&self, module: &str) -> bool {
        self.lora().is_some_and(|lora| lora.targets.include(module))
    }

    pub(super) fn check_targets(&self) -> Result<()> {
        let Some(Lora { targets, dropout, tables, .. }) = self.lora() else { return Ok(()) };
        let mut adapted = self.projections().filter(|module| self.is_adapted(module));
        if *dropout > 0.0 && adapted.any(lora::is_parameter) {
            return Err(Error::setup(
                "lora.dropout cannot apply to experts or routers, as it cannot in PEFT",
                format!("remove lora.dropout, or set lora.targets = {ATTENTION_MODULES}"),
            ));
        }
        if self.is_adapted(HEAD_MODULE) && (*dropout > 0.0 || tables.head) {
            let key = if tables.head {
                format!("{HEAD_MODULE} in lora.train_modules")
            } else {
                "lora.dropout".into()
            };
            let problem = format!("LoRA on {HEAD_MODULE} cannot go with {key}");
            return Err(Error::setup(
                problem,
                format!("remove {key}, or take {HEAD_MODULE} out of lora.targets"),
            ));
        }
        self.check_variants()?;
        let TargetModules::Named(names) = targets else { return Ok(()) };
        let is_half = |module: &str, name: &str| {
            unfused_names(module).iter().flatten().any(|half| ends_with(half, name))
        };
        let problem = |name: &String| {
            let mut plain = self.projections().filter(|module| !self.is_adapted(module));
            if plain.any(|module| is_half(module, name)) {
                return Some(format!(
                    "the LoRA target {name:?} is half of the experts' {}, which takes one adapter",
                    GATE_UP
                ));
            }
            let matches =
                self.projections().any(|module| ends_with(module, name) || is_half(module, name));
            (!matches)
                .then(|| format!("the LoRA target {name:?} matches no projection of the model"))
        };
        let problem = match names.iter().find_map(problem) {
            Some(problem) => problem,
            None if names.is_empty() => "the list of LoRA targets is empty".into(),
            None => return Ok(()),
        };
        let known = Vec::from_iter(self.projections().map(last_part).collect::<BTreeSet<_>>());
        Err(Error::setup(problem, format!("choose lora.targets from {}", known.join(", "))))
    }

    /// Refuses what DoRA and trained rows cannot go with.
    fn check_variants(&self) -> Result<()> {
        let Some(Lora { use_dora, token_rows, tables, .. }) = self.lora() else { return Ok(()) };
        let mut adapted = self.projections().filter(|module| self.is_adapted(module));
        let is_on_head = self.is_adapted(HEAD_MODULE);
        let off_the_head = format!("take {HEAD_MODULE} out of lora.targets");
        let (problem, help) = if *use_dora && adapted.any(lora::is_parameter) {
            (
                "DoRA cannot apply to experts or routers, as it cannot in PEFT".into(),
                format!("remove lora.use_dora, or set lora.targets = {ATTENTION_MODULES}"),
            )
        } else if *use_dora && is_on_head {
            (format!("DoRA on {HEAD_MODULE} is not supported"), off_the_head)
        } else if token_rows.is_some() && is_on_head {
            (format!("model.add_tokens cannot go with LoRA on {HEAD_MODULE}"), off_the_head)
        } else if token_rows.is_some() && (tables.embedding || tables.head) {
            (
                "model.add_tokens cannot go with lora.train_modules".into(),
                "remove lora.train_modules: the added tokens' rows are trained without it".into(),
            )
        } else {
            return Ok(());
        };
        Err(Error::setup(problem, help))
    }

    /// The adapted modules, by their last names where every layer has them.
    pub fn target_names(&self) -> Vec<String> {
        self.shortest(self.projections(), last_part)
    }

    /// PEFT's `target_modules` and `target_parameters`.
    pub(crate) fn peft_targets(&self) -> PeftTargets {
        let [modules, parameters] = [false, true]
            .map(|kind| self.projections().filter(move |it| lora::is_parameter(it) == kind));
        // In a mixture, PEFT would take the last name of a dense layer's projection for the experts'.
        // In a multimodal model, any last name may also be that of a module in the vision tower.
        let has_others = self.names().is_some_and(|names| !names.carried.is_empty());
        let is_ambiguous = |module: &str| {
            has_others || self.mixture().is_some() && within_feed_forward(module).is_some()
        };
        let modules =
            self.shortest(modules, |it| if is_ambiguous(it) { it } else { last_part(it) });
        let parameters = self.shortest(parameters, |it| within_feed_forward(it).unwrap_or(it));
        let weight = |name: String| if is_router(&name) { weight_of(&name) } else { name };
        let parameters = parameters.into_iter().map(weight).collect();
        PeftTargets { modules, parameters, shares_table: self.shares_table() }
    }

    /// Those of `modules` that are adapted, each by its `short` name unless one that is not has it too.
    fn shortest<'a>(
        &self,
        modules: impl Iterator<Item = &'a str>,
        short: impl Fn(&'a str) -> &'a str,
    ) -> Vec<String> {
        let (adapted, plain): (Vec<_>, Vec<_>) =
            modules.partition(|module| self.is_adapted(module));
        let partial: BTreeSet<_> = plain.into_iter().map(&short).collect();
        let name =
            |module| Some(short(module)).filter(|it| !partial.contains(it)).unwrap_or(module);
        BTreeSet::from_iter(adapted.into_iter().map(name)).into_iter().map(String::from).collect()
    }
}
