//! A decoder's model, in each precision and packing, and what crosses the borders of its chain.

use rpipe_devices::{Packing, Precision, fp8, int8};

use super::chain::chain;
use super::lookups::TableLookup;
use super::{Model, UnitRole};
use crate::adapters::lora::Method;
use crate::arch::Architecture;
use crate::batch::Widths;
use crate::border::{ActivationLayout, Crossing};
use crate::error::{Error, Result};
use crate::tensors::Tensor;
use crate::units::build::Build;
use crate::units::unit::Unit;
use crate::units::weights::UnitWeights;

impl Model {
    /// In f32. Refuses a target that matches no projection.
    pub fn new(mut arch: Architecture, method: Method) -> Result<Self> {
        if let Some(rows) = method.token_rows() {
            arch = arch.with_tokens(&rows.ids)?;
        }
        let model = Self::assemble(arch, method, Precision::F32, None);
        model.check_targets().and_then(|()| model.check_groups()).map(|()| model)
    }

    /// The same with its frozen projections quantised. It must have an adapter.
    pub fn quantized(self, packing: Packing) -> Result<Self> {
        match &self.architecture().published {
            Some(published) if published.packing == packing => Ok(self),
            Some(published) => Err(Error::setup(
                format!(
                    "model.quantize is {packing}, and the checkpoint is already in {}",
                    published.packing
                ),
                "remove model.quantize: the checkpoint's weights stay packed as they are",
            )),
            None => {
                let model = self.rebuilt(self.precision, Some(packing));
                model.check_groups().map(|()| model)
            }
        }
    }

    /// The same in another precision, unless its widths do not suit that.
    pub fn in_precision(self, precision: Precision) -> Result<Self> {
        let problem = precision.packing().and_then(|_| self.why_not_in_8_bits(precision));
        match problem {
            Some(problem) => Err(Error::setup(problem, "set train.precision = \"bf16\"")),
            None if precision == self.precision => Ok(self),
            None => Ok(self.rebuilt(precision, self.quantize)),
        }
    }

    /// The same with its LM head in about so many tiles, whatever its size.
    pub fn with_head_tiles(&self, count: usize) -> Self {
        let mut arch = self.architecture().clone();
        arch.head.tiles = Some(count.max(1));
        Self::assemble(arch, self.method.clone(), self.precision, self.quantize)
    }

    fn why_not_in_8_bits(&self, precision: Precision) -> Option<String> {
        if self.lora().is_some_and(|lora| lora.use_dora) {
            return Some(format!("DoRA is not supported with {precision} matmuls"));
        }
        if self.quantize.is_some() {
            return Some(format!(
                "{precision} matmuls pack the weights in their own way, so they cannot go with model.quantize"
            ));
        }
        if let Some(packing @ (Packing::Nf4 | Packing::Mxfp4)) = self.packing() {
            return Some(format!(
                "{precision} matmuls would unpack the checkpoint's {packing} weights to twice their size"
            ));
        }
        let multiple = if precision == Precision::Int8 { int8::GROUP } else { fp8::MULTIPLE };
        let mut widths = self.architecture().projection_widths();
        let width = widths.find(|width| !width.is_multiple_of(multiple))?;
        Some(format!(
            "the model has a projection {width} wide, and {precision} needs multiples of {multiple}"
        ))
    }

    /// Another architecture, trained in the same way, but for any tokens' rows.
    pub(crate) fn with_architecture(&self, mut arch: Architecture) -> Self {
        arch.published = None;
        arch.added_rows = 0;
        let mut method = self.method.clone();
        if let Method::Lora(lora) = &mut method {
            lora.token_rows = None;
        }
        Self::assemble(arch, method, self.precision, self.packing())
    }

    fn rebuilt(&self, precision: Precision, quantize: Option<Packing>) -> Self {
        Self::assemble(self.architecture().clone(), self.method.clone(), precision, quantize)
    }

    fn assemble(
        arch: Architecture,
        method: Method,
        precision: Precision,
        quantize: Option<Packing>,
    ) -> Self {
        let ropes = &arch.ropes();
        let build = &Build { arch: &arch, ropes, method: &method, precision, quantize };
        Self::of_chain(build, chain(build))
    }

    /// Lays out what crosses the borders of `chain`, and the tables that feed it.
    pub(crate) fn of_chain(build: &Build, chain: Vec<(UnitRole, Box<dyn Unit>)>) -> Self {
        let Build { arch, ropes, method, precision, quantize } = *build;
        let (roles, units): (_, Vec<_>) = chain.into_iter().unzip();
        let crossings = units.iter().flat_map(|unit| [unit.takes(), unit.gives()].concat());
        let activation = ActivationLayout::new(arch.hidden, crossings);
        let mut host_tables = UnitWeights::new(method);
        Self {
            architecture: Some(arch.clone()),
            widths: Widths { activation, angles: ropes.width(), expected: 0 },
            method: method.clone(),
            precision,
            quantize,
            border_widths: border_widths(&units, activation),
            lookups: TableLookup::all(build, &units, activation, &mut host_tables),
            host_tables,
            units,
            roles,
        }
    }

    /// Refuses a quantised tensor that would share a scale with the next.
    fn check_groups(&self) -> Result<()> {
        let Some(packing) = self.packing() else { return Ok(()) };
        let Some(Tensor { name, shape, .. }) =
            self.packed().find(|it| it.elements.len() % packing.group() != 0)
        else {
            return Ok(());
        };
        Err(Error::setup(
            format!(
                "{name} is {shape:?}, and {packing} needs multiples of {} weights",
                packing.group()
            ),
            "use the model unquantised: its f32, f16 or bf16 checkpoint, without model.quantize",
        ))
    }
}

/// The values of each token that cross into each unit: its own, and what passes through it to later units.
fn border_widths(units: &[Box<dyn Unit>], activation: ActivationLayout) -> Vec<usize> {
    let mut widths = vec![0; units.len()];
    let mut awaited = Vec::<Crossing>::new();
    for (width, unit) in widths.iter_mut().zip(units).rev() {
        let taken = unit.takes();
        let own = Vec::from_iter(unit.gives().iter().chain(&taken).map(|it| it.tensor));
        awaited.retain(|crossing| !own.contains(&crossing.tensor));
        awaited.extend(taken);
        *width = activation.width_of(&awaited);
    }
    widths
}
