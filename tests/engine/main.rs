//! The engine on the CPU backend: against PyTorch, against finite differences, and against itself.

mod convolution;
mod gradients;
mod parity;
mod timm;
mod training;

/// Values from -1 to 1, as `generate` in `tools/reference/digests.py` makes them.
fn generate(name: &str, count: usize) -> Vec<f64> {
    let seed = name
        .bytes()
        .fold(0xCBF2_9CE4_8422_2325, |seed: u64, byte| (seed ^ u64::from(byte)).wrapping_mul(0x0100_0000_01B3));
    let value = |index: u64| {
        let z = seed.wrapping_add(index.wrapping_mul(0x9E37_79B9_7F4A_7C15));
        let z = (z ^ z >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let z = (z ^ z >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        ((z ^ z >> 31) >> 11) as f64 / 2f64.powi(52) - 1.0
    };
    (1..=count as u64).map(value).collect()
}

fn generate_labels(name: &str, count: usize, classes: usize) -> Vec<u8> {
    generate(name, count).into_iter().map(|value| ((value + 1.0) / 2.0 * (classes + 1) as f64) as u8).collect()
}

/// Asserts that the error, as a vector, is short beside `expected`.
fn assert_close(name: &str, actual: &[f64], expected: &[f64], tolerance: f64) {
    assert_eq!(actual.len(), expected.len(), "{name} has the wrong length");
    let squares: f64 = actual.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    let error = (squares / expected.iter().map(|value| value * value).sum::<f64>()).sqrt();
    assert!(error < tolerance, "{name} is off by {error}");
}

#[test]
fn an_output_that_is_empty_short_or_not_finite_is_not_close() {
    for (actual, expected) in [(&[][..], &[1.0][..]), (&[], &[]), (&[1.0], &[1.0, 2.0]), (&[f64::NAN], &[1.0])] {
        assert!(std::panic::catch_unwind(|| assert_close("it", actual, expected, 0.1)).is_err(), "{actual:?}");
    }
}
