//! The emulator catches the bugs of `native/planted.cpp`.

use std::ffi::CString;
use std::{env, ptr};

use cudarc::driver::result;
use rpipe_standin::{Accesses, StandIn, in_child};

use crate::{expect_fault, run_case, start};

const WORDS: usize = 64;

#[test]
fn planted_bugs_are_caught_and_waste_is_counted() {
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
    let wasteful = run_case(StandIn::new().count_accesses(), "waste").expect_clean();
    let expected = Accesses {
        wide_bytes: 2 * 8 * 16,
        wide_sector_bytes: 2 * 8 * 32,
        narrow_bytes: 64 * 4,
        async_bytes: 64 * 16,
        overlapped_bytes: 0,
        shared_accesses: 2 * 2,
        bank_conflicts: 2 * (4 * 7 + 31),
    };
    assert_eq!(wasteful.gpus[0].accesses["planted_waste"], expected);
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
