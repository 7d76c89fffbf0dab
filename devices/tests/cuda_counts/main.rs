//! What the stand-in counts of the kernels' work, where no card is at hand to time it.

mod accesses;
mod blocks;
mod flops;
mod paced;

use rpipe_devices::cuda::Cuda;
use rpipe_devices::{
    AttentionOperands, BumpAllocator, DType, Device, HostArena, LoraBackward, Matrix, Op, Region,
    Stream, StreamRole,
};

/// A stream on the first card, and memory to allocate. What is not uploaded is NaN.
struct Bench {
    stream: Box<dyn Stream>,
    allocator: BumpAllocator,
}

/// Examples laid end to end, and the heads that attend to them.
#[derive(Clone, Copy)]
struct Rows {
    lengths: &'static [usize],
    window: Option<usize>,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
}

impl Rows {
    /// The start and the end of each token's example.
    fn bounds(self) -> Vec<[usize; 2]> {
        let mut bounds = Vec::new();
        for &length in self.lengths {
            let start = bounds.len();
            bounds.resize(start + length, [start, start + length]);
        }
        bounds
    }
}

impl Bench {
    fn new() -> Self {
        let device = Cuda::open(0).unwrap();
        let allocator = BumpAllocator::new(device.alloc(2 << 30).unwrap());
        Self { stream: device.stream(StreamRole::Compute).unwrap(), allocator }
    }

    fn run(&mut self, op: Op) {
        self.stream.run(op).unwrap();
    }

    fn indices(&mut self, values: &[usize], cols: usize) -> Matrix {
        let words: Vec<_> = values.iter().map(|&value| value as u32).collect();
        let bytes: &[u8] = bytemuck::cast_slice(&words);
        let host = HostArena::new(bytes.len()).unwrap().take(bytes.len());
        host.write(|to| to.copy_from_slice(bytes));
        let region = self.allocator.region(bytes.len());
        self.stream.upload(region, &host, 0).unwrap();
        region.matrix(values.len() / cols, cols, DType::U32)
    }

    fn read(&mut self, region: Region, dtype: DType) -> Vec<f32> {
        let host = HostArena::new(region.bytes()).unwrap().take(region.bytes());
        self.stream.download(&host, 0, region).unwrap();
        self.stream.record().unwrap().synchronize().unwrap();
        host.read(|bytes| dtype.decode(bytes))
    }

    /// Runs the backward pass of an adapter's B, of rank 16.
    fn go_back_through_b(&mut self, tokens: usize, outputs: usize) {
        let lora = LoraBackward {
            d_b: self.allocator.matrix(outputs, 16, DType::F32),
            d_low: self.allocator.matrix(tokens, 16, DType::Bf16),
            dy: self.allocator.matrix(tokens, outputs, DType::Bf16),
            low: self.allocator.matrix(tokens, 16, DType::Bf16),
            b: self.allocator.matrix(outputs, 16, DType::Bf16),
            scale: 2.0,
        };
        self.run(Op::LoraBackward(lora));
    }

    /// Runs attention and its backward pass.
    fn attend(&mut self, rows: Rows, dtype: DType) {
        let Rows { window, heads, kv_heads, head_dim, .. } = rows;
        let bounds = self.indices(rows.bounds().as_flattened(), 2);
        let mut of = |heads| self.allocator.matrix(bounds.rows(), heads * head_dim, dtype);
        let [out, q, d_out, dq] = [heads; 4].map(&mut of);
        let [k, v, dk, dv] = [kv_heads; 4].map(of);
        let [lse, delta] = [(); 2].map(|()| self.allocator.matrix(heads, q.rows(), DType::F32));
        let forward = AttentionOperands {
            out,
            lse,
            q,
            k,
            v,
            bounds,
            head_dim,
            scale: AttentionOperands::usual_scale(head_dim),
            window,
            chosen: None,
        };
        self.run(Op::Attention(forward));
        self.run(Op::AttentionBackward { forward, d_out, dq, dk, dv, delta });
    }
}
