//! The emulator catches the bugs of `native/planted.cpp`.

use std::ffi::CString;
use std::{env, ptr};

use cudarc::driver::result;
use rpipe_standin::{StandIn, in_child};

use crate::{expect_fault, run_case, start};

const WORDS: usize = 64;

#[test]
fn planted_kernel_bugs_are_caught() {
    in_child(|| {
        let name = CString::new(format!("planted_{}", env::var("CASE").unwrap())).unwrap();
        let (stream, mut words) = start(4 * WORDS);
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
    run_case(StandIn::new(), "nothing").expect_clean();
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
        expect_fault(run_case(StandIn::new(), bug), words);
    }
}
