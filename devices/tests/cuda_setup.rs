//! What the CUDA back end says and does on machines that are set up in different ways.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use rpipe_devices::cuda::{self, Cuda};
use rpipe_devices::{
    BumpAllocator, DType, Device, Error, HostArena, Needs, Op, Precision, Quantized, Result,
    Scaled, StreamRole, Sums, Write, check, fp8,
};
use rpipe_standin::{StandIn, in_child};

/// Asserts that `result` is a set-up error whose cause and cure say these things.
#[track_caller]
fn refused<T>(result: Result<T>, cause: &str, cure: &str) {
    match result {
        Err(Error::Setup { problem, help }) => {
            assert!(problem.contains(cause) && help.contains(cure), "{problem}\nhelp: {help}");
        }
        Err(other) => panic!("not a set-up error: {other}"),
        Ok(_) => panic!("not refused"),
    }
}

#[test]
fn cards_and_libraries_are_listed() {
    in_child(|| {
        let gpus = cuda::gpus().unwrap();
        assert_eq!(gpus.iter().map(|gpu| gpu.ordinal).collect::<Vec<_>>(), [0, 1]);
        assert!(gpus.iter().all(|gpu| gpu.usable && gpu.memory_bytes == 3 << 30));
        assert_eq!(gpus[1].uuid, "GPU-a1a1a1a1-a1a1-a1a1-a1a1-a1a1a1a1a1a1");
        assert_eq!(Cuda::open(1).unwrap().name(), "cuda:1 (Stand-in GPU)");
        refused(Cuda::open(2), "no cuda:2: the NVIDIA driver lists cuda:0", "hardware.devices");
        let found = cuda::libraries();
        let versions = [found.driver, found.cublas, found.nvrtc].map(|it| it.version.unwrap());
        assert_eq!(versions, ["13.0", "13.0.0", "13.0"]);
    });
    StandIn::new().gpus(2).memory(3 << 30).rerun().expect_clean();
}

#[test]
fn a_driver_with_no_card_lists_none() {
    in_child(|| {
        assert!(cuda::gpus().unwrap().is_empty());
        refused(Cuda::open(0), "lists no GPU", "nvidia-smi");
    });
    StandIn::new().gpus(0).rerun().expect_clean();
}

#[test]
fn a_broken_driver_is_not_taken_for_no_gpu() {
    in_child(|| {
        refused(cuda::gpus(), "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", "restart");
        let driver = cuda::libraries().driver;
        assert!(driver.found && driver.help.unwrap().contains("restart"));
    });
    StandIn::new().broken_driver().rerun().expect_clean();
}

#[test]
fn a_toolkits_stub_does_not_hide_the_driver() {
    in_child(|| {
        check::answers(&Cuda::open(0).unwrap()).unwrap();
        refused(Cuda::open(0).unwrap().alloc(1 << 40), "too little free memory", "hardware.vram");
        assert!(!fs::read_to_string("/proc/self/maps").unwrap().contains("stubs/libcuda.so"));
    });
    StandIn::new().with_driver_stub().rerun().expect_clean();
}

#[test]
fn an_old_driver_is_refused() {
    in_child(|| refused(cuda::gpus(), "runs CUDA 11.8", "525 or newer"));
    StandIn::new().driver_version(11, 8).rerun().expect_clean();
}

#[test]
fn an_old_card_is_refused_by_name() {
    in_child(|| {
        assert!(!cuda::gpus().unwrap()[0].usable);
        refused(Cuda::open(0), "cuda:0 (Stand-in GPU) is sm_75", "sm_80 or newer");
    });
    StandIn::new().capability(7, 5).rerun().expect_clean();
}

#[test]
fn a_card_newer_than_nvrtc_runs_the_code_of_its_family() {
    in_child(|| drop(Cuda::open(0).unwrap()));
    assert_eq!(StandIn::new().capability(12, 1).rerun().expect_clean().compilations, 1);
}

#[test]
fn a_card_of_a_family_unknown_to_nvrtc_is_refused() {
    in_child(|| refused(Cuda::open(0), "which is sm_130", "nvidia-cuda-nvrtc"));
    StandIn::new().capability(13, 0).rerun().expect_clean();
}

#[test]
fn missing_cublas_names_its_package() {
    in_child(|| {
        refused(
            Cuda::open(0),
            "cuBLAS (libcublas.so.13 or",
            "`pip install -U 'nvidia-cublas==13.*'`",
        );
        let found = cuda::libraries();
        assert!(found.nvrtc.found && !found.cublas.found && found.cublas.help.is_some());
    });
    StandIn::new().without_cublas().rerun().expect_clean();
}

#[test]
fn missing_nvrtc_names_its_package() {
    in_child(|| {
        refused(Cuda::open(0), "NVRTC", "`pip install -U 'nvidia-cuda-nvrtc==13.*'`");
        refused(cuda::compile_report("sm_89"), "NVRTC", "nvidia-cuda-nvrtc");
    });
    StandIn::new().without_nvrtc().rerun().expect_clean();
}

#[test]
fn libraries_too_new_for_the_driver_are_passed_over() {
    in_child(|| {
        let cure = "`pip install -U nvidia-cublas-cu12 nvidia-cuda-nvrtc-cu12`";
        refused(Cuda::open(0), "cuBLAS (libcublas.so.12)", cure);
        assert!(cuda::compile_report("sm_89").is_ok(), "compiling alone needs no driver");
    });
    StandIn::new().driver_version(12, 4).rerun().expect_clean();
}

#[test]
fn a_library_that_does_not_load_is_named() {
    in_child(|| refused(Cuda::open(0), "libcublas.so.13: file too short", "nvidia-cublas"));
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("libcublas.so.13"), "torn").unwrap();
    let adjust = |command: &mut Command| _ = command.env("RPIPE_CUDA_LIBS", folder.path());
    StandIn::new().rerun_with(adjust).expect_clean();
}

fn install_libraries(folder: &Path) {
    fs::create_dir_all(folder).unwrap();
    for library in ["cublas", "nvrtc"].map(StandIn::library) {
        symlink(&library, folder.join(library.file_name().unwrap())).unwrap();
    }
}

#[test]
fn the_wheels_of_the_active_environment_are_found() {
    in_child(|| {
        let found = cuda::libraries();
        for path in [found.cublas.path.unwrap(), found.nvrtc.path.unwrap()] {
            assert!(path.parent().unwrap().ends_with("python3.12/site-packages/nvidia/cu13/lib"));
        }
    });
    let prefix = tempfile::tempdir().unwrap();
    install_libraries(&prefix.path().join("lib/python3.12/site-packages/nvidia/cu13/lib"));
    for (set, unset) in [("VIRTUAL_ENV", "CONDA_PREFIX"), ("CONDA_PREFIX", "VIRTUAL_ENV")] {
        let adjust = |command: &mut Command| {
            command.env_remove("RPIPE_CUDA_LIBS").env_remove(unset).env(set, prefix.path());
        };
        StandIn::new().rerun_with(adjust).expect_clean();
    }
}

#[test]
fn a_bad_architecture_is_refused_with_the_choices() {
    in_child(|| {
        assert!(cuda::compile_report("sm_86").unwrap().iter().any(|kernel| kernel.name == "rope"));
        for arch in ["sm_75", "sm_1", "89", ""] {
            refused(cuda::compile_report(arch), &format!("`{arch}`"), "one of sm_80, sm_86");
        }
    });
    StandIn::new().gpus(0).rerun().expect_clean();
}

#[test]
fn kernels_are_compiled_once_unless_the_cache_is_damaged_or_unusable() {
    in_child(|| drop([Cuda::open(0).unwrap(), Cuda::open(1).unwrap()]));
    let standin = StandIn::new().gpus(2);
    let compilations = |standin: &StandIn| standin.rerun().expect_clean().compilations;
    assert_eq!([compilations(&standin), compilations(&standin)], [1, 0]);

    let files: Vec<_> = fs::read_dir(standin.cache_home().join("rpipe/cuda")).unwrap().collect();
    let [Ok(file)] = &files[..] else { panic!("not one file: {files:?}") };
    let whole = fs::read(file.path()).unwrap();
    for kept in [0, whole.len() - 2] {
        fs::write(file.path(), &whole[..kept]).unwrap();
        assert_eq!([compilations(&standin), compilations(&standin)], [1, 0]);
    }

    let standin = standin.capability(8, 6);
    assert_eq!(compilations(&standin), 1, "another card needs other code");
    fs::remove_dir_all(standin.cache_home()).unwrap();
    fs::write(standin.cache_home(), "a file in the folder's place").unwrap();
    assert_eq!([compilations(&standin), compilations(&standin)], [1, 1]);
}

#[test]
fn models_that_the_kernels_cannot_run_are_refused() {
    in_child(|| {
        let device = Cuda::open(0).unwrap();
        let needs = Needs::dense;
        device.supports(&needs(Precision::Bf16, 128)).unwrap();
        device.supports(&needs(Precision::Bf16, 96)).unwrap();
        device.supports(&needs(Precision::Bf16, 512)).unwrap();
        refused(device.supports(&needs(Precision::Bf16, 72)), "size 72", "hardware.devices");
        refused(device.supports(&needs(Precision::Bf16, 528)), "size 528", "hardware.devices");
        refused(device.supports(&needs(Precision::F32, 64)), "not in f32", "train.precision");
        refused(check::operations(&device, Precision::F32), "not in f32", "train.precision");
    });
    StandIn::new().rerun().expect_clean();
}

#[test]
fn each_precision_needs_its_architecture() {
    let supports = |capability: Option<(i32, i32)>, precision| {
        let capability = capability.map(|(major, minor)| cuda::Version { major, minor });
        cuda::supports("the card", capability, &Needs::dense(precision, 64))
    };
    for capability in [None, Some((8, 9)), Some((9, 0)), Some((12, 0))] {
        supports(capability, Precision::Fp8).unwrap();
        refused(supports(capability, Precision::F32), "not in f32", "train.precision");
    }
    supports(Some((8, 0)), Precision::F16).unwrap();
    refused(
        supports(Some((8, 6)), Precision::Fp8),
        "the card is sm_86, and fp8 needs sm_89",
        "f16",
    );
    refused(supports(Some((7, 5)), Precision::F16), "f16 needs sm_80", "hardware.devices");
}

#[test]
fn what_fp8_lacks_is_named_and_stops_nothing_else() {
    in_child(|| {
        let [cause, cure] = ["CAUSE", "CURE"].map(|name| std::env::var(name).unwrap());
        let device = Cuda::open(0).unwrap();
        refused(device.verify(Precision::Fp8), &cause, &cure);
        device.supports(&Needs::dense(Precision::F16, 64)).unwrap();

        let mut allocator = BumpAllocator::new(device.alloc(1 << 14).unwrap());
        let [x, out] = [(); 2].map(|()| allocator.matrix(16, 16, DType::Bf16));
        let [scale, peaks] = [1, fp8::PEAKS].map(|cols| allocator.matrix(1, cols, DType::F32));
        let a = Scaled { codes: allocator.matrix(16, 16, DType::E4M3), scale };
        let codes = Quantized { rows: 16, plain: Some(a.codes), transposed: None, scale };
        let mut stream = device.stream(StreamRole::Compute).unwrap();
        let write = Write::Set;
        refused(stream.run(Op::Quantize { out: codes, x, peaks }), &cause, &cure);
        refused(stream.run(Op::ScaledMatMul { out, a, b: a, write }), &cause, &cure);
        let a = x.into();
        let b = x.t();
        stream.run(Op::MatMul { out, a, b, scale: 1.0, write, sums: Sums::F32 }).unwrap();
    });
    let machine = StandIn::new;
    for (standin, cause, cure) in [
        (machine().capability(8, 6), "cuda:0 (Stand-in GPU) is sm_86", "RTX 40"),
        (machine().without_cublas_lt(), "libcublasLt.so.13", "nvidia-cublas"),
        (machine().cublas_lt_version(12, 1, 0), "cuBLASLt 12.1.3 or newer", "nvidia-cublas"),
        (machine().nvrtc_version(12, 0), "NVRTC 12.1 or newer", "nvidia-cuda-nvrtc"),
    ] {
        let report = standin.rerun_with(|child| _ = child.env("CAUSE", cause).env("CURE", cure));
        let gpu = &report.expect_clean().gpus[0];
        assert_eq!((gpu.products, gpu.launches()), (1, 0));
    }
}

#[test]
fn too_little_memory_is_a_set_up_error() {
    in_child(|| {
        let device = Cuda::open(0).unwrap();
        device.alloc(device.free_memory().unwrap() as usize).unwrap();
        device.stream(StreamRole::Compute).expect("cuBLAS has room left");
        refused(device.alloc(1 << 30), "allocate 1024 MiB", "hardware.vram");
        refused(device.pin(HostArena::new(2 << 20).unwrap().memory()), "pin 2 MiB", "WSL2");
    });
    StandIn::new().memory(1 << 30).pin_limit(1 << 20).rerun().expect_clean();
}
