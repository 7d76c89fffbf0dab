//! The CUDA back end's results: its host code and kernels, on the stand-in, against the CPU.

use rpipe_devices::cuda::{self, Cuda};
use rpipe_devices::{
    AttentionOperands, BumpAllocator, DType, Device, Error, Op, Precision, StreamRole, check,
};
use rpipe_standin::{GpuReport, PerMatmul, StandIn, in_child};

/// Checks `count` operations in `precision`, and tells what that took.
fn check_all(precision: Precision, count: usize) -> GpuReport {
    in_child(|| {
        let checks = check::operations(&Cuda::open(0).unwrap(), precision).unwrap();
        println!("{checks:#?}");
        assert_eq!(checks.len(), count, "one check for each operation");
        assert!(checks.iter().all(check::OpCheck::passed));
    });
    StandIn::new().rerun().expect_clean().gpus.remove(0)
}

#[test]
fn every_operation_matches_the_cpu_in_bf16() {
    let gpu = check_all(Precision::Bf16, 56);
    assert_eq!(gpu.kernels.len(), 77, "every kernel ran: {gpu:?}");
    assert_eq!(gpu.products_by_kind, PerMatmul { bf16: 24, ..PerMatmul::default() });
}

#[test]
fn every_operation_matches_the_cpu_in_f16() {
    let gpu = check_all(Precision::F16, 56);
    let own = gpu.kernels.keys().filter(|name| name.ends_with("_f16"));
    assert_eq!((gpu.kernels.len(), own.count()), (77, 69), "every kernel ran: {gpu:?}");
    let products = PerMatmul { f16: 11, f16_with_f32_sums: 25, ..PerMatmul::default() };
    assert_eq!(gpu.products_by_kind, products);
}

#[test]
fn every_operation_matches_the_cpu_in_fp8() {
    let gpu = check_all(Precision::Fp8, 60);
    assert_eq!(gpu.kernels.len(), 87, "every kernel ran: {gpu:?}");
    assert_eq!(gpu.products_by_kind, PerMatmul { bf16: 24, fp8: 13, ..PerMatmul::default() });
}

/// The CPU's own tests hold each of its kernels to plain loops.
#[test]
fn every_operation_matches_the_cpu_in_int8_and_its_sums_exactly() {
    let gpu = check_all(Precision::Int8, 60);
    assert_eq!(gpu.kernels.len(), 83, "every kernel ran: {gpu:?}");
}

#[test]
fn a_pass_in_one_precision_does_not_vouch_for_another() {
    let cases = [(Precision::F16, "rope_f16", "rope"), (Precision::Fp8, "unpack", "unpack")];
    in_child(|| {
        let (precision, _, op) = cases[std::env::var("CASE").unwrap().parse::<usize>().unwrap()];
        let device = Cuda::open(0).unwrap();
        device.verify(Precision::Bf16).unwrap();
        let refusal = device.verify(precision).unwrap_err().to_string();
        assert!(refusal.contains(&format!("does not match the CPU in {op} (")), "{refusal}");
    });
    let mut standin = StandIn::new();
    for (case, (_, kernel, _)) in cases.into_iter().enumerate() {
        standin = standin.wrong_kernel(kernel);
        standin.rerun_with(|child| _ = child.env("CASE", case.to_string())).expect_clean();
    }
}

#[test]
fn a_wrong_kernel_is_refused_by_name_and_not_remembered() {
    in_child(|| {
        for _ in 0..2 {
            let refusal = Cuda::open(0).unwrap().verify(Precision::Bf16);
            let Err(Error::Setup { problem, .. }) = refusal else { panic!("{refusal:?}") };
            assert!(
                problem.contains("does not match the CPU in attention_backward ("),
                "{problem}"
            );
            assert!(!problem.contains("), "), "no other operation is named: {problem}");
        }
    });
    StandIn::new().wrong_kernel("attention_dkv_128").rerun().expect_clean();
}

#[test]
fn a_pass_is_remembered_until_the_driver_changes() {
    in_child(|| {
        let device = Cuda::open(0).unwrap();
        let free = device.free_memory().unwrap();
        device.verify(Precision::Bf16).unwrap();
        assert_eq!(device.free_memory().unwrap(), free, "the check gives its memory back");
    });
    let launches = |standin: &StandIn| standin.rerun().expect_clean().gpus[0].launches();
    let standin = StandIn::new();
    assert!(launches(&standin) > 0);
    assert_eq!(launches(&standin), 0);
    assert!(launches(&standin.driver_version(13, 1)) > 0);
}

#[test]
fn operands_that_the_kernels_cannot_take_are_refused() {
    in_child(|| {
        let device = Cuda::open(0).unwrap();
        let other = Cuda::open(0).unwrap();
        let mut stream = device.stream(StreamRole::Compute).unwrap();
        let mut refusal = |op| stream.run(op).unwrap_err().to_string();
        let mut allocator = BumpAllocator::new(device.alloc(1 << 20).unwrap());
        let x = allocator.matrix(4, 8, DType::F32);
        let bias = allocator.matrix(1, 8, DType::F32);
        assert!(refusal(Op::AddBias { x, bias }).contains("takes bf16"));
        let foreign = other.alloc(256).unwrap().matrix(4, 8, DType::Bf16);
        assert!(refusal(Op::Zero { out: foreign }).contains("do not fit"));
        let [out, q, k, v] =
            [(); 4].map(|()| allocator.matrix(4, 72, DType::Bf16).col_range(1..65));
        let lse = allocator.matrix(1, 4, DType::F32);
        let bounds = allocator.matrix(4, 2, DType::U32);
        let skewed = AttentionOperands {
            out,
            lse,
            q,
            k,
            v,
            bounds,
            head_dim: 64,
            scale: AttentionOperands::usual_scale(64),
            window: None,
            chosen: None,
        };
        assert!(refusal(Op::Attention(skewed)).contains("16-byte borders"));
        assert!(device.stream(StreamRole::Copy).unwrap().run(Op::Zero { out: x }).is_err());
    });
    assert_eq!(StandIn::new().rerun().expect_clean().gpus[0].launches(), 0);
}

#[test]
fn a_copy_stream_narrows_at_the_highest_priority() {
    in_child(|| {
        let device = Cuda::open(0).unwrap();
        let mut allocator = BumpAllocator::new(device.alloc(1 << 12).unwrap());
        let [out, x] = [DType::Bf16, DType::F32].map(|dtype| allocator.matrix(3, 128, dtype));
        let [mut compute, mut copies] =
            [StreamRole::Compute, StreamRole::Copy].map(|role| device.stream(role).unwrap());
        compute.run(Op::Zero { out: x }).unwrap();
        copies.wait(&compute.record().unwrap()).unwrap();
        copies.run(Op::Narrow { out, x }).unwrap();
        assert!(copies.run(Op::Narrow { out: x, x: out }).is_err());
    });
    let gpu = &StandIn::new().rerun().expect_clean().gpus[0];
    assert_eq!((gpu.launches(), gpu.urgent_launches), (2, 1));
}

#[test]
fn rows_more_than_2_to_the_32_elements_apart_are_reached() {
    in_child(|| {
        const STRIDE: usize = (1 << 32) + 8;
        let device = Cuda::open(0).unwrap();
        let mut arena = rpipe_devices::HostArena::new(16).unwrap();
        device.pin(arena.memory()).unwrap();
        let host = arena.take(16);
        let region = device.alloc(2 * STRIDE * 2).unwrap();
        let mut stream = device.stream(StreamRole::Compute).unwrap();
        stream
            .run(Op::Zero { out: region.matrix(2, STRIDE, DType::Bf16).col_range(0..8) })
            .unwrap();
        stream.download(&host, 0, region.slice(2 * STRIDE..2 * STRIDE + 16)).unwrap();
        stream.record().unwrap().synchronize().unwrap();
        assert_eq!(host.read(|bytes| DType::Bf16.decode(bytes)), [0.0; 8]);
    });
    StandIn::new().rerun().expect_clean();
}

#[test]
#[ignore = "needs NVIDIA's NVRTC"]
fn real_nvrtc_compiles_every_kernel_with_no_spills() {
    for arch in ["sm_80", "sm_86", "sm_89", "sm_90", "sm_120"] {
        let kernels = cuda::compile_report(arch).unwrap();
        assert_eq!(kernels.len(), 162);
        for kernel in kernels {
            assert!(kernel.registers > 8 && kernel.spill_bytes == 0, "{arch}: {kernel:?}");
        }
    }
}
