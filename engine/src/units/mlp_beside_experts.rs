//! An MLP whose output joins that of the experts before it: `norm(mlp(x)) + norm(experts)`.

use rpipe_devices::{Matrix, Region};

use super::activation::Activation;
use super::build::Build;
use super::linear::Linear;
use super::mlp::{GatedMlp, MlpBuffers};
use super::norm::Norm;
use super::residual::{Connection, Position, Residual, Sublayer};
use super::weights::UnitWeights;
use crate::arch::Mlp;
use crate::border::{Carried, Crossing};
use crate::error::Result;
use crate::pass::{Destination, Flops, Ops, Workspace};

pub(crate) struct MlpBesideExperts {
    mlp: GatedMlp,
    mlp_norm: Norm,
    expert_norm: Norm,
}

#[derive(Clone, Copy)]
pub(crate) struct BesideBuffers {
    mlp: MlpBuffers,
    of_mlp: Matrix,
    of_experts: Matrix,
    /// Each of those once it is normed; going back, the gradient of the first.
    spare: Matrix,
    norm: Region,
}

impl MlpBesideExperts {
    pub fn unit(build: &Build, position: Position, mlp: Mlp) -> Residual<Self> {
        let Build { arch, method, .. } = *build;
        let mut weights = UnitWeights::new(method);
        let connection =
            Connection::new(&mut weights, arch, position, arch.names.feed_forward_norms);
        let mut norm = |name| {
            Norm::new(&mut weights, arch, &format!("{}.{name}", position.prefix), arch.hidden)
        };
        let mlp_norm = norm(arch.names.beside.mlp_output_norm);
        let expert_norm = norm(arch.names.beside.expert_norms.after);
        let mlp = GatedMlp::new(&mut weights, build, position.prefix, mlp);
        connection.around(Self { mlp, mlp_norm, expert_norm }, weights)
    }
}

impl Sublayer for MlpBesideExperts {
    type Buffers = BesideBuffers;

    fn first_linear(&self) -> &Linear {
        self.mlp.first_linear()
    }

    fn flops(&self, needs_input_grad: bool, _: f64, fast: f64) -> Flops {
        Flops { output: 0.0, ..self.mlp.token_flops(needs_input_grad, fast, 0.0) }
    }

    fn takes(&self) -> Vec<Crossing> {
        vec![Crossing::new(Carried::ExpertOutput, self.mlp.down.outputs())]
    }

    fn buffers(&self, workspace: &mut Workspace) -> BesideBuffers {
        let hidden = self.mlp.down.outputs();
        BesideBuffers {
            mlp: self.mlp.buffers(workspace),
            of_mlp: workspace.saved(hidden),
            of_experts: workspace.saved(hidden),
            spare: workspace.scratch(hidden),
            norm: workspace.norm_scratch(1),
        }
    }

    fn forward(
        &self,
        ops: &mut Ops,
        b: BesideBuffers,
        output: Option<Destination>,
        input: Activation,
    ) -> Result<()> {
        let of_experts = ops.carry[Carried::ExpertOutput];
        ops.save(b.of_experts, of_experts)?;
        self.mlp.forward(ops, b.mlp, Some(Destination::set(b.of_mlp)), input)?;
        let Some(output) = output else { return Ok(()) };
        self.mlp_norm.forward(ops, b.spare, b.of_mlp)?;
        ops.put(output, b.spare)?;
        self.expert_norm.forward(ops, b.spare, of_experts)?;
        ops.put(Destination::add(output.matrix), b.spare)
    }

    fn backward(
        &self,
        ops: &mut Ops,
        b: BesideBuffers,
        d_input: Option<Destination>,
        d_output: Matrix,
        input: Activation,
    ) -> Result<()> {
        let d_experts = Destination::set(ops.carry[Carried::ExpertOutput]);
        self.expert_norm.backward(ops, b.norm, d_experts, d_output, b.of_experts)?;
        self.mlp_norm.backward(ops, b.norm, Destination::set(b.spare), d_output, b.of_mlp)?;
        self.mlp.backward(ops, b.mlp, d_input, b.spare, input)
    }
}
