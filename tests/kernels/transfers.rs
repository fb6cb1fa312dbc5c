//! Copies to and from a card take effect in the order of the calls, though they travel on two streams.

use d2hu::backend::cuda::driver::Driver;
use d2hu::backend::cuda::gpu::Gpu;

/// Odd sizes: one that is copied directly, one within a page, one of several, and one beyond all the staging memory.
const SIZES: [usize; 4] = [5, (1 << 20) + 3, (40 << 20) + 1, (150 << 20) + 7];

fn pattern(len: usize, round: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251 + round) as u8).collect()
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_reads_see_the_writes_before_them_and_none_after() {
    let mut gpu = Driver::open(0).unwrap_or_else(|error| panic!("{error}"));
    for len in SIZES {
        let (address, rounds) = (gpu.allocate(len as u64 + 1).unwrap() + 1, [0, 1, 2].map(|round| pattern(len, round)));
        let readings = rounds.each_ref().map(|bytes| {
            gpu.write(address, bytes).unwrap();
            gpu.start_read(address, len).unwrap()
        });
        let mut found = vec![0; len];
        for (reading, expected) in readings.into_iter().zip(&rounds).rev() {
            reading(&mut found).unwrap();
            assert!(found == *expected, "{len} bytes, read later");
        }
        gpu.read(address, &mut found).unwrap();
        assert!(found == rounds[2], "{len} bytes, read at once");
    }
}
