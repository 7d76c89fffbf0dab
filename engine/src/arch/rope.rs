//! Rotary position embeddings, and the ways of stretching them over a longer context.

use std::f64::consts::TAU;
use std::ops::Range;
use std::sync::Arc;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rope {
    pub theta: f64,
    pub scaling: RopeScaling,
    /// Radians per position, for each pair of a head's values.
    frequencies: Vec<f32>,
    /// Multiplies every cosine and sine.
    pub amplitude: f32,
    long_rows: Option<LongRows>,
    growth: Option<Growth>,
    /// That of the queries, if this one is for the keys alone.
    queries: Option<Arc<Rope>>,
}

/// Multiplies the cosines and sines of a position by `1 + beta · ln(1 + floor(position / period))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Growth {
    pub beta: f32,
    pub period: usize,
}

/// The frequencies of every position of a row that is longer than `above`.
#[derive(Clone, Debug, PartialEq)]
struct LongRows {
    above: usize,
    frequencies: Vec<f32>,
}

/// A model's distinct RoPEs. Their cosines and sines lie side by side.
#[derive(Default)]
pub(crate) struct Ropes(Vec<Arc<Rope>>);

/// The cosines and sines of [`Ropes`], with a row for each position.
#[derive(Default)]
pub(crate) struct AngleTable {
    width: usize,
    /// The longest row that takes the first table.
    switch: usize,
    short: Vec<f32>,
    long: Vec<f32>,
}

/// transformers' `rope_type`. `original` is the context that the model had before it was stretched.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum RopeScaling {
    Default,
    Linear {
        factor: f64,
    },
    Llama3 {
        factor: f64,
        original: f64,
        low_turns: f64,
        high_turns: f64,
    },
    /// Only the first `pairs` turn.
    Proportional {
        factor: f64,
        pairs: usize,
    },
    Yarn(Yarn),
    LongRope(LongRope),
}

/// Each pair has its own factor, and another in a row that is longer than `original`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LongRope {
    pub factor: f64,
    pub original: f64,
    pub short_factors: Vec<f32>,
    pub long_factors: Vec<f32>,
    pub attention_factor: Option<f64>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Yarn {
    pub factor: f64,
    pub original: f64,
    pub beta_fast: f64,
    pub beta_slow: f64,
    pub truncates: bool,
    pub attention_factor: Option<f64>,
    pub mscale: Option<f64>,
    pub mscale_all_dim: Option<f64>,
}

impl Rope {
    /// For the first `dims` values of each head.
    pub fn new(dims: usize, theta: f64, scaling: &RopeScaling) -> Self {
        let plain = |pair: usize| 1.0 / (theta as f32).powf((2 * pair) as f32 / dims as f32);
        // Each kind slows a pair down by `factor`, except for the share `kept(pair)` of it.
        let stretched = |factor: f64, kept: &dyn Fn(usize) -> f64| {
            let frequency = |pair| {
                let kept = kept(pair).clamp(0.0, 1.0);
                (f64::from(plain(pair)) * (kept + (1.0 - kept) / factor)) as f32
            };
            Self {
                theta,
                scaling: scaling.clone(),
                frequencies: (0..dims / 2).map(frequency).collect(),
                amplitude: 1.0,
                long_rows: None,
                growth: None,
                queries: None,
            }
        };
        match *scaling {
            RopeScaling::Default => stretched(1.0, &|_| 1.0),
            RopeScaling::Linear { factor } => stretched(factor, &|_| 0.0),
            RopeScaling::Proportional { factor, pairs } => {
                let mut rope = stretched(factor, &|_| 0.0);
                rope.frequencies[pairs..].fill(0.0);
                rope
            }
            RopeScaling::Llama3 { factor, original, low_turns, high_turns } => {
                let turns = |pair| original * f64::from(plain(pair)) / TAU;
                stretched(factor, &|pair| (turns(pair) - low_turns) / (high_turns - low_turns))
            }
            RopeScaling::Yarn(ref yarn) => {
                let ramp = yarn.ramp(dims, theta);
                let span = if ramp.start == ramp.end { 0.001 } else { ramp.end - ramp.start };
                let rope = stretched(yarn.factor, &|pair| 1.0 - (pair as f64 - ramp.start) / span);
                Self { amplitude: yarn.amplitude() as f32, ..rope }
            }
            RopeScaling::LongRope(ref long) => {
                let slowed = |factors: &[f32]| {
                    factors.iter().enumerate().map(|(pair, it)| plain(pair) / it).collect()
                };
                let derived = (1.0 + long.factor.max(1.0).log(long.original)).sqrt();
                Self {
                    frequencies: slowed(&long.short_factors),
                    amplitude: long.attention_factor.unwrap_or(derived) as f32,
                    long_rows: Some(LongRows {
                        above: long.original as usize,
                        frequencies: slowed(&long.long_factors),
                    }),
                    ..stretched(1.0, &|_| 1.0)
                }
            }
        }
    }

    /// The same for the keys, with a second RoPE that also scales the queries.
    pub fn with_query_growth(&self, growth: Growth) -> Self {
        let queries = Self { growth: Some(growth), ..self.clone() };
        Self { queries: Some(Arc::new(queries)), ..self.clone() }
    }

    /// The RoPE of the queries, if it is not this one.
    pub fn of_queries(&self) -> Option<&Arc<Self>> {
        self.queries.as_ref()
    }

    /// That of the queries.
    pub fn query_growth(&self) -> Option<Growth> {
        self.of_queries()?.growth
    }

    /// How many times slower each pair turns than with no scaling. That is infinite if it does not turn.
    pub fn slowdowns(&self) -> impl Iterator<Item = f32> {
        let plain = Self::new(self.width(), self.theta, &RopeScaling::Default).frequencies;
        plain.into_iter().zip(&self.frequencies).map(|(plain, own)| plain / own)
    }

    /// How many values of each head it spans.
    pub fn width(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// The cosines and then the sines of a position in a row of `length`. The angle is rounded to f32
    /// first, as it was when the model was trained.
    fn angles(&self, position: usize, length: usize) -> impl Iterator<Item = f32> {
        let long = self.long_rows.as_ref().filter(|long| length > long.above);
        let frequencies = long.map_or(&self.frequencies, |long| &long.frequencies);
        let amplitude = self.amplitude * self.growth.map_or(1.0, |growth| growth.at(position));
        [f32::cos, f32::sin].into_iter().flat_map(move |wave| {
            frequencies.iter().map(move |frequency| amplitude * wave(position as f32 * frequency))
        })
    }
}

impl Growth {
    fn at(self, position: usize) -> f32 {
        1.0 + self.beta * ((position / self.period) as f32).ln_1p()
    }
}

impl Ropes {
    pub fn of<'a>(all: impl Iterator<Item = &'a Arc<Rope>>) -> Self {
        let mut distinct = Vec::new();
        for rope in all.flat_map(|rope| [rope].into_iter().chain(rope.of_queries())) {
            if !distinct.contains(rope) {
                distinct.push(Arc::clone(rope));
            }
        }
        Self(distinct)
    }

    /// The values for each token.
    pub fn width(&self) -> usize {
        self.0.iter().map(|rope| rope.width()).sum()
    }

    /// Where among those `rope` has its own.
    pub fn columns(&self, rope: &Rope) -> Range<usize> {
        let start = self.0.iter().take_while(|it| ***it != *rope).map(|it| it.width()).sum();
        start..start + rope.width()
    }

    /// For rows of up to `capacity` tokens.
    pub fn table(&self, capacity: usize) -> AngleTable {
        let switches = self.0.iter().filter_map(|rope| Some(rope.long_rows.as_ref()?.above));
        let switch = switches.fold(capacity, usize::min);
        let rows = |length: usize| {
            let row = |position| self.0.iter().flat_map(move |rope| rope.angles(position, length));
            (0..length).flat_map(row).collect()
        };
        let long = if capacity > switch { rows(capacity) } else { Vec::new() };
        AngleTable { width: self.width(), switch, short: rows(switch), long }
    }
}

impl AngleTable {
    /// Those of some `positions` in a row of `length`.
    pub fn rows(&self, positions: Range<usize>, length: usize) -> &[f32] {
        let table = if length > self.switch { &self.long } else { &self.short };
        &table[positions.start * self.width..positions.end * self.width]
    }

    /// Whether a row's positions turn otherwise once it has grown from one length to another.
    pub fn switches(&self, from: usize, to: usize) -> bool {
        (from..to).contains(&self.switch)
    }
}

impl Yarn {
    /// The pairs over which it goes from keeping a frequency to slowing it down in full.
    fn ramp(&self, dims: usize, theta: f64) -> Range<f64> {
        // The pair that makes this many turns over the original context.
        let pair = |turns: f64| dims as f64 / 2.0 * (self.original / (turns * TAU)).log(theta);
        let mut ramp = pair(self.beta_fast)..pair(self.beta_slow);
        if self.truncates {
            ramp = ramp.start.floor()..ramp.end.ceil();
        }
        ramp.start.max(0.0)..ramp.end.min(dims as f64 - 1.0)
    }

    fn amplitude(&self) -> f64 {
        let grown = |weight: f64| 1.0 + 0.1 * weight * self.factor.max(1.0).ln();
        let derived = match self.mscale.zip(self.mscale_all_dim) {
            Some((above, below)) => grown(above) / grown(below),
            None => grown(1.0),
        };
        self.attention_factor.unwrap_or(derived)
    }
}
