//! The stand-in catches planted kernel bugs, and holds cuBLAS calls to their rules.

use std::ffi::{CString, c_void};
use std::os::unix::fs::symlink;
use std::{env, ptr};

use cudarc::cublas::sys::{self as cublas, cublasStatus_t as Status, cudaDataType as Type};
use cudarc::driver::result::{self, stream::StreamKind};
use cudarc::driver::sys::CUstream;
use rpipe_standin::{Report, StandIn, in_child};

const WORDS: usize = 64;

/// A stream and [`WORDS`] words of memory on the first card.
fn start() -> (CUstream, u64) {
    result::init().unwrap();
    // SAFETY: card 0 exists, and its context is current for the allocation.
    unsafe {
        result::ctx::set_current(result::primary_ctx::retain(0).unwrap()).unwrap();
        let memory = result::malloc_sync(4 * WORDS).unwrap();
        (result::stream::create(StreamKind::NonBlocking).unwrap(), memory)
    }
}

fn run_case(case: &str) -> Report {
    // cudarc's own cuBLAS calls look on the loader's path alone, and for this name first.
    let folder = tempfile::tempdir().unwrap();
    for name in ["libcuda.so", "libcublas.so"] {
        symlink(StandIn::library("cublas"), folder.path().join(name)).unwrap();
    }
    StandIn::new().rerun_with(|command| {
        command.env("CASE", case).env("LD_LIBRARY_PATH", folder.path());
    })
}

#[track_caller]
fn expect_fault(case: &str, words: &str) {
    let faults = run_case(case).faults;
    assert!(faults.len() == 1 && faults[0].contains(words), "{case}: {faults:?}");
}

#[test]
fn planted_kernel_bugs_are_caught() {
    in_child(|| {
        let name = CString::new(format!("planted_{}", env::var("CASE").unwrap())).unwrap();
        let (stream, mut words) = start();
        let mut found = [0u32; WORDS];
        // SAFETY: the kernel takes one pointer, and `found` outlives the copy.
        unsafe {
            let image = c"stand-in machine code for sm_89";
            let module = result::module::load_data(image.as_ptr().cast()).unwrap();
            let kernel = result::module::get_function(module, name).unwrap();
            let arguments = &mut [ptr::from_mut(&mut words).cast()];
            result::launch_kernel(kernel, (1, 1, 1), (64, 1, 1), 0, stream, arguments).unwrap();
            let pin = cudarc::driver::sys::cuMemHostRegister_v2;
            pin(found.as_mut_ptr().cast(), 4 * WORDS, 0).result().unwrap();
            result::memcpy_dtoh_async(&mut found, words, stream).unwrap();
            result::stream::synchronize(stream).unwrap();
        }
        assert!(found.into_iter().eq((0..64).rev()));
    });
    run_case("nothing").expect_clean();
    for (bug, words) in [
        ("read_after_write", "after another thread's write"),
        ("write_after_read", "after another thread's read"),
        ("unset_read", "read before it is written"),
        ("shared_overrun", "shared memory is out of bounds"),
        ("global_overrun", "goes out of bounds"),
        ("misaligned_load", "misaligned"),
        ("skipped_barrier", "others wait at a barrier"),
        ("divergent_exchange", "diverge"),
        ("unawaited_copy", "copy in flight"),
        ("bank_conflict", "bank conflict"),
    ] {
        expect_fault(bug, words);
    }
}

#[test]
fn products_are_held_to_the_rules() {
    in_child(|| {
        let case = env::var("CASE").unwrap();
        let (stream, memory) = start();
        let at = |offset| (memory + offset) as *mut c_void;
        let (one, zero) = (1f32, 0f32);
        let plain = cublas::cublasOperation_t::CUBLAS_OP_N;
        let handle = cudarc::cublas::result::create_handle().unwrap();
        // SAFETY: the stand-in checks each device address, and the scalars outlive the calls.
        unsafe {
            cublas::cublasSetStream_v2(handle, stream.cast());
            assert_eq!(
                cublas::cublasSetWorkspace_v2(handle, at(8), 8),
                Status::CUBLAS_STATUS_INVALID_VALUE
            );
            cublas::cublasSetWorkspace_v2(handle, at(0), 8);
            if case == "stream_set_last" {
                cublas::cublasSetStream_v2(handle, stream.cast());
            }
            if case != "default_math" {
                let mode = cublas::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
                cublas::cublasSetMathMode(handle, mode);
            }
            // [4, 2] · [2, 3], into `out`.
            let product = |a_leading, out, out_type| {
                cublas::cublasGemmEx(
                    handle,
                    plain,
                    plain,
                    4,
                    3,
                    2,
                    ptr::from_ref(&one).cast(),
                    at(16),
                    Type::CUDA_R_16BF,
                    a_leading,
                    at(32),
                    Type::CUDA_R_16BF,
                    2,
                    ptr::from_ref(&zero).cast(),
                    at(out),
                    out_type,
                    4,
                    cublas::cublasComputeType_t::CUBLAS_COMPUTE_32F,
                    cublas::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
                )
            };
            assert_eq!(product(3, 64, Type::CUDA_R_32F), Status::CUBLAS_STATUS_INVALID_VALUE);
            assert_eq!(product(4, 64, Type::CUDA_R_16F), Status::CUBLAS_STATUS_NOT_SUPPORTED);
            let out = match case.as_str() {
                "misaligned" => 66,
                "overrun" => 212,
                _ => 208,
            };
            assert_eq!(product(4, out, Type::CUDA_R_32F), Status::CUBLAS_STATUS_SUCCESS);
            result::stream::synchronize(stream).unwrap();
        }
    });
    assert_eq!(run_case("right").expect_clean().gpus[0].product_flops, 2 * 4 * 3 * 2);
    expect_fault("stream_set_last", "no workspace");
    expect_fault("default_math", "may sum in its output's type");
    expect_fault("misaligned", "misaligned");
    expect_fault("overrun", "out of bounds");
}
