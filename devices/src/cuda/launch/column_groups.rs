//! The launches of the operations on groups of columns.

use super::launcher::{ELEMENTWISE_THREADS, Grid, Launcher};
use crate::cuda::arguments::{View, WARP, divisor, shape, view};
use crate::cuda::kernels::name_in;
use crate::{GroupOp, Matrix, Result, Write};

impl Launcher<'_> {
    pub(super) fn column_groups(&self, op: GroupOp) -> Result<()> {
        let all = op.widest();
        let name = &name_in(all.dtype, op.name());
        // From group to group, in an operand whose one group may serve all.
        let step = |it: Matrix, width: usize| if it.cols == all.cols { width } else { 0 };
        match op {
            GroupOp::Multiply { out, x, factors, write } => {
                let width = all.cols / factors.cols;
                let groups = all.rows * factors.cols;
                let stride = if factors.rows == 1 { 0 } else { factors.stride };
                self.launch(
                    name,
                    Grid::chunks(groups, width),
                    &[
                        &view(out),
                        &view(x),
                        &view(Matrix { stride, ..factors }),
                        &step(x, width),
                        &u64::from(write == Write::Add),
                        &divisor(factors.cols),
                        &shape(groups, width),
                    ],
                )
            }
            GroupOp::Dots { out, a, b } => {
                let width = all.cols / out.cols;
                self.launch(
                    name,
                    Grid::covering(out.rows * out.cols * WARP, ELEMENTWISE_THREADS),
                    &[
                        &view(out),
                        &view(a),
                        &view(b),
                        &step(b, width),
                        &divisor(out.cols),
                        &out.rows,
                        &width,
                    ],
                )
            }
            GroupOp::Sum { out, x, factors } => {
                let factors = factors.map_or(View::NULL, view);
                self.elementwise(name, out, &[&view(x), &factors, &(x.cols / out.cols)])
            }
            GroupOp::GatedMean { out, x, gates } => {
                self.elementwise(name, out, &[&view(x), &view(gates), &(x.cols / out.cols)])
            }
            GroupOp::GatedMeanBackward { dx, x, gates, dy } => self.elementwise(
                name,
                dy,
                &[&view(dx), &view(x), &view(gates), &(x.cols / dy.cols)],
            ),
        }
    }
}
