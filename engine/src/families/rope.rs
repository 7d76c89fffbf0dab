//! RoPE's keys in `config.json`: `rope_theta` with `rope_scaling`, or the newer `rope_parameters`.

use std::sync::Arc;

use super::config::Config;
use crate::arch::rope::{LongRope, Rope, RopeScaling, Yarn};
use crate::error::Result;

const SUPPORTED: &str =
    "use a model whose RoPE is default, linear, llama3, yarn, longrope or proportional";

/// One RoPE's keys, and what holds where they say nothing.
#[derive(Clone, Copy)]
pub(super) struct RopeKeys<'a> {
    pub parameters: Config<'a>,
    pub theta: f64,
    pub context: usize,
    /// The family's default for a top-level `original_max_position_embeddings`.
    pub original_context: Option<f64>,
    /// The share of each head that turns by default, if the family's attention can turn only a part.
    pub partial_share: Option<f64>,
}

/// The object that has the RoPE's own keys.
pub(super) fn parameters(config: Config) -> Result<Config> {
    for key in ["rope_scaling", "rope_parameters"] {
        config.get::<serde_json::Map<_, _>>(key)?;
    }
    let is_scaled = config.json["rope_scaling"].as_object().is_some_and(|keys| !keys.is_empty());
    Ok(config.inside(if is_scaled { "rope_scaling" } else { "rope_parameters" }))
}

impl RopeKeys<'_> {
    pub fn read(self, config: Config, head_dim: usize) -> Result<Arc<Rope>> {
        let key = "partial_rotary_factor";
        let share = self.parameters.positive(key)?.or(config.positive(key)?);
        let share = share.or(self.partial_share).unwrap_or(1.0);
        let theta = self.parameters.positive("rope_theta")?.unwrap_or(self.theta);
        if self.parameters.json["rope_type"] == "proportional" && share <= 1.0 {
            let factor = self.parameters.positive("factor")?.unwrap_or(1.0);
            let pairs = (head_dim as f64 * share) as usize / 2;
            let scaling = RopeScaling::Proportional { factor, pairs };
            return Ok(Arc::new(Rope::new(head_dim, theta, &scaling)));
        }
        if share != 1.0 && self.partial_share.is_none() {
            return Err(config.refuse(
                format!("{key} is not supported"),
                "use a model whose RoPE is over whole heads",
            ));
        }
        let dims = (head_dim as f64 * share) as usize;
        if dims == 0 || dims > head_dim || dims % 2 == 1 {
            return Err(config.invalid(format!("{key} cannot be {share} in heads of {head_dim}")));
        }
        Ok(Arc::new(Rope::new(dims, theta, &self.scaling(config, dims)?)))
    }

    fn scaling(self, config: Config, dims: usize) -> Result<RopeScaling> {
        let Self { parameters, context, .. } = self;
        let key = "original_max_position_embeddings";
        let original = config.positive(key)?.or(self.original_context);
        let original = original.or(parameters.positive(key)?).unwrap_or(context as f64);
        let factor = parameters.positive("factor")?.unwrap_or(context as f64 / original);
        let required = |key| parameters.required(key, Config::positive);
        let weight = |key| -> Result<_> { Ok(parameters.get::<f64>(key)?.filter(|it| *it != 0.0)) };
        let pair_factors = |key| match parameters.required::<Vec<f32>>(key, Config::get)? {
            factors if factors.len() == dims / 2 && factors.iter().all(|it| *it > 0.0) => {
                Ok(factors)
            }
            _ => Err(config.invalid(format!("{key} must be {} numbers above 0", dims / 2))),
        };
        let kind = parameters.get::<String>("rope_type")?.or(parameters.get("type")?);
        // The first long Phi-3 models gave LongRoPE other names.
        let is_long = !parameters.json["long_factor"].is_null();
        Ok(match kind.as_deref().unwrap_or("default") {
            "default" => RopeScaling::Default,
            "linear" => RopeScaling::Linear { factor: required("factor")? },
            "llama3" => RopeScaling::Llama3 {
                low_turns: required("low_freq_factor")?,
                high_turns: required("high_freq_factor")?,
                factor: required("factor")?,
                original,
            },
            "yarn" if !is_long => RopeScaling::Yarn(Yarn {
                factor,
                original,
                beta_fast: parameters.positive("beta_fast")?.unwrap_or(32.0),
                beta_slow: parameters.positive("beta_slow")?.unwrap_or(1.0),
                truncates: parameters.get("truncate")?.unwrap_or(true),
                attention_factor: parameters.positive("attention_factor")?,
                mscale: weight("mscale")?,
                mscale_all_dim: weight("mscale_all_dim")?,
            }),
            "longrope" | "su" | "yarn" => RopeScaling::LongRope(LongRope {
                factor,
                original,
                short_factors: pair_factors("short_factor")?,
                long_factors: pair_factors("long_factor")?,
                attention_factor: parameters.positive("attention_factor")?,
            }),
            other => {
                return Err(
                    config.refuse(format!("RoPE type {other:?} is not supported"), SUPPORTED)
                );
            }
        })
    }
}
