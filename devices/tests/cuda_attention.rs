//! The attention kernels on many packings and windows: their tiles are skipped, masked or taken
//! whole by rules that a few fixed cases cannot cover.

use rpipe_devices::cpu::Cpu;
use rpipe_devices::cuda::Cuda;
use rpipe_devices::{
    AttentionOperands, BumpAllocator, DType, Device, HostArena, Op, StreamRole, random,
};
use rpipe_standin::{StandIn, in_child};

const HEADS: usize = 2;

struct Batch {
    lengths: Vec<usize>,
    dtype: DType,
    head_dim: usize,
    window: Option<usize>,
    /// Seeds the values of each example.
    keys: Vec<u64>,
}

impl Batch {
    /// Lengths and windows on and beside the borders of tiles.
    fn drawn(seed: u64, dtype: DType) -> Self {
        const SIZES: [usize; 12] = [1, 2, 15, 16, 17, 31, 33, 63, 64, 65, 128, 200];
        let size = |position| SIZES[random::bits(seed, position) as usize % SIZES.len()];
        let examples = 1 + seed % 4;
        Self {
            lengths: (0..examples).map(size).collect(),
            dtype,
            head_dim: if seed.is_multiple_of(5) { 128 } else { 64 },
            window: (!seed.is_multiple_of(3)).then(|| size(examples)),
            keys: (0..examples).map(|example| random::bits(seed, 100 + example)).collect(),
        }
    }

    /// A row for each token, of `out`, `dq`, `dk` and `dv` side by side.
    fn run(&self, device: &dyn Device) -> Vec<Vec<f32>> {
        let tokens = self.lengths.iter().sum();
        let dim = self.head_dim;
        let wide = HEADS * dim;
        let width = 2 * (HEADS + 1) * dim;
        let mut values = Vec::new();
        let mut spans = Vec::new();
        for (&length, &key) in self.lengths.iter().zip(&self.keys) {
            values.extend((0..length * width).map(|i| 2.0 * random::signed(key, i as u64)));
            let start = spans.len() / 2;
            spans.extend([start as f32, (start + length) as f32].repeat(length));
        }

        let mut arena = HostArena::new(4 << 20).unwrap();
        device.pin(arena.memory()).unwrap();
        let mut allocator = BumpAllocator::new(device.alloc(4 << 20).unwrap());
        let mut stream = device.stream(StreamRole::Compute).unwrap();
        let mut upload = |values: &[f32], dtype: DType| {
            let bytes = values.len() * dtype.size();
            let host = arena.take(bytes);
            let region = allocator.region(bytes);
            host.write(|bytes| dtype.encode(values, bytes));
            stream.upload(region, &host, 0).unwrap();
            region.matrix(tokens, values.len() / tokens, dtype)
        };
        let inputs = upload(&values, self.dtype);
        let bounds = upload(&spans, DType::U32);
        let results = allocator.region(tokens * width * 2);
        let parts = [0..wide, wide..2 * wide, 2 * wide..width - dim, width - dim..width];
        let [d_out, q, k, v] = parts.clone().map(|cols| inputs.col_range(cols));
        let outputs = results.matrix(tokens, width, self.dtype);
        let [out, dq, dk, dv] = parts.map(|cols| outputs.col_range(cols));
        let [lse, delta] = [(); 2].map(|()| allocator.matrix(HEADS, tokens, DType::F32));
        let forward = AttentionOperands {
            out,
            lse,
            q,
            k,
            v,
            bounds,
            head_dim: dim,
            scale: AttentionOperands::usual_scale(dim),
            window: self.window,
            chosen: None,
        };
        stream.run(Op::Attention(forward)).unwrap();
        stream.run(Op::AttentionBackward { forward, d_out, dq, dk, dv, delta }).unwrap();

        let host = arena.take(results.bytes());
        stream.download(&host, 0, results).unwrap();
        stream.record().unwrap().synchronize().unwrap();
        host.read(|bytes| self.dtype.decode(bytes)).chunks(width).map(<[f32]>::to_vec).collect()
    }
}

#[test]
fn every_token_matches_the_cpu_in_any_packing() {
    in_child(|| {
        let gpu = Cuda::open(0).unwrap();
        let cpu = Cpu::reference().unwrap();
        let in_bf16 = (0..48).map(|seed| (seed, DType::Bf16, 0.01));
        for (seed, dtype, limit) in
            in_bf16.chain((48..60).map(|seed| (seed, DType::F16, 0.01 / 8.0)))
        {
            let batch = Batch::drawn(seed, dtype);
            for (token, (found, expected)) in
                batch.run(&gpu).iter().zip(batch.run(&cpu)).enumerate()
            {
                let miss: f32 = found.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
                let size: f32 = expected.iter().map(|value| value * value).sum();
                let lengths = &batch.lengths;
                let window = batch.window;
                let error = (miss / size).sqrt();
                assert!(error < limit, "token {token} of {lengths:?}, window {window:?}: {error}");
            }
        }
    });
    StandIn::new().rerun().expect_clean();
}

#[test]
fn an_example_does_not_move_with_its_neighbours_or_the_order_of_blocks() {
    in_child(|| {
        let gpu = Cuda::open(0).unwrap();
        let run = |keys| {
            Batch {
                lengths: vec![45, 90, 30],
                dtype: DType::Bf16,
                head_dim: 64,
                window: None,
                keys,
            }
            .run(&gpu)
        };
        let first = run(vec![1, 2, 3]);
        let second = run(vec![4, 2, 5]);
        assert!(first[45..135] == second[45..135]);
        assert!(first[44] != second[44] && first[135] != second[135]);
    });
    StandIn::new().rerun().expect_clean();
}
