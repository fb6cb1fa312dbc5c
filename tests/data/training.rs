//! From a dataset to batches, and from logits to masks.

use d2hu::backend::Augmentation;
use d2hu::data::*;

use crate::folder::*;

const PAPER: Augmenter =
    Augmenter { rotation: std::f32::consts::PI, flip: true, shape: None, intensity: 0.0, colour: false, volume: None };

#[test]
fn the_demo_gives_batches_and_its_truth_comes_back() {
    let (folder, cache) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    write_demo(folder.path()).unwrap();
    let dataset = Dataset::open_with_cache(folder.path(), &DataOptions::default(), cache.path()).unwrap();
    let split = dataset.split(Ratios::default(), 0).unwrap();
    assert_eq!([split.train.len(), split.val.len(), split.test.len()], [112, 16, 32]);
    let preprocessing = dataset.preprocessing(&split).unwrap();
    assert_eq!(preprocessing.window(), Size::square(64));
    let mut batch = Batch::default();
    Sampler::new(&dataset, &split.train, &preprocessing, 112).unwrap().fill(0, 0, 0, &mut batch).unwrap();
    let mean = |power| batch.images.iter().map(|&x| f64::from(x).powi(power)).sum::<f64>() / batch.images.len() as f64;
    assert!(mean(1).abs() < 1e-4 && (mean(2) - 1.0).abs() < 1e-4);

    let truth = dataset.truth(0).unwrap();
    let mut prediction = dataset.slices(0, &preprocessing).unwrap().prediction(false);
    prediction.set_slice(0, &truth.classes.iter().map(|&class| f32::from(class) - 0.5).collect::<Vec<_>>());
    let written = cache.path().join("out.png");
    prediction.mask.write(&written, &preprocessing.classes).unwrap();
    assert_eq!(image::open(written).unwrap(), image::open(&dataset.cases()[0].masks[0]).unwrap());
}

fn fill(sampler: &Sampler, seed: u64, epoch: usize, step: usize) -> Batch {
    let mut batch = Batch::default();
    sampler.fill(seed, epoch, step, &mut batch).unwrap();
    batch
}

#[test]
fn batches_are_a_pure_function_and_an_epoch_sees_each_case_once() {
    let folder = Folder::new();
    for case in 0..6 {
        folder.image(&format!("images/{case}.png"));
        folder.mask(&format!("masks/{case}.png"), 0..case);
    }
    let (dataset, preprocessing) = folder.prepare(&["--size", "16"]);
    let sampler = |batch| Sampler::new(&dataset, &[0, 1, 2, 3, 4, 5], &preprocessing, batch).unwrap();
    let (used, mut reused) = (sampler(2), fill(&sampler(9), 5, 5, 0));
    let rows = |epoch| -> Vec<usize> {
        let labels =
            (0..used.steps_per_epoch()).flat_map(|step| fill(&used, 1, epoch, step).labels).collect::<Vec<_>>();
        labels.chunks(64 * 64).map(|sample| sample.iter().filter(|&&class| class == 1).count() / 16).collect()
    };
    let mut first = rows(0);
    assert_ne!(first, rows(1));
    first.sort();
    assert_eq!(first, [0, 1, 2, 3, 4, 5], "an empty mask is a case too");
    used.fill(1, 0, 2, &mut reused).unwrap();
    assert_eq!(reused, fill(&sampler(2), 1, 0, 2));
    assert_ne!(reused.warps, fill(&used, 2, 0, 2).warps);
    let padding =
        reused.labels.iter().zip(&reused.images).filter(|(class, value)| **class == IGNORED && **value == 0.0);
    assert_eq!(padding.count(), 2 * (64 * 64 - 16 * 16));
    assert_eq!((sampler(9).steps_per_epoch(), fill(&sampler(9), 0, 0, 0).warps.len()), (1, 9));
}

#[test]
fn warps_turn_flip_and_enlarge_within_their_ranges() {
    let mut random = <rand_chacha::ChaCha8Rng as rand::SeedableRng>::seed_from_u64(0);
    for (augmenter, flips, half_turns) in
        [(PAPER, 400..600, 400..600), (Augmenter { rotation: 0.5, flip: false, ..PAPER }, 0..1, 0..1)]
    {
        let warps: Vec<_> = (0..1000).map(|_| augmenter.draw(&mut random).affine).collect();
        assert!(flips.contains(&warps.iter().filter(|[a, b, _, c, d, _]| a * d - b * c < 0.0).count()));
        assert!(half_turns.contains(&warps.iter().filter(|warp| warp[4] < 0.0).count()));
        for [a, b, tx, c, d, ty] in warps {
            assert!((0.7999..1.0001).contains(&a.hypot(c)) && (a.hypot(c) - b.hypot(d)).abs() < 1e-6);
            assert!((a * b + c * d).abs() < 1e-6 && tx == 0.0 && ty == 0.0);
        }
    }
}

#[test]
fn resizing_is_pillows_and_logits_return_as_in_pytorch() {
    let folder = Folder::new();
    folder.save("images/a.png", grey(7, 1, |x, _| [0, 200, 30, 90, 255, 10, 120][x as usize]));
    folder.save("masks/a.png", grey(7, 1, |x, _| [0, 255, 255, 0, 255, 0, 0][x as usize]));
    let (dataset, mut preprocessing) = folder.prepare(&["--size", "3x1", "--fit", "resize"]);
    // Image.resize((3, 1), BILINEAR) gives [92, 116, 102] for the image and [164, 135, 55] for the mask.
    let Normalization::Fixed { mean, .. } = preprocessing.normalization[0] else { panic!("pictures share one scale") };
    preprocessing.normalization[0] = Normalization::Fixed { mean: 0.0, std: 1.0, window: None };
    let slices = dataset.slices(0, &preprocessing).unwrap();
    assert_eq!(slices.get(0).unwrap(), [92.0, 116.0, 102.0]);
    assert!((mean - slices.get(0).unwrap().iter().sum::<f32>() / 3.0).abs() < 1e-4);
    let labels = fill(&Sampler::new(&dataset, &[0], &preprocessing, 1).unwrap(), 0, 0, 0).labels;
    assert_eq!(labels.into_iter().filter(|&class| class != IGNORED).collect::<Vec<_>>(), [1, 1, 0]);

    // F.interpolate(torch.tensor([[[[2., -3, 1]]]]), (1, 7), mode="bilinear").sigmoid()
    let mut prediction = slices.prediction(true);
    prediction.set_slice(0, &[2.0, -3.0, 1.0]);
    assert_eq!(prediction.mask.classes, [1, 1, 0, 0, 0, 1, 1]);
    prediction.write_probabilities(0, &folder.path("p.nii")).unwrap();
    let written = Scan::read(&folder.path("p.nii")).unwrap().samples.into_f32();
    assert!(
        written
            .iter()
            .zip([0.8808, 0.78342, 0.29794, 0.04743, 0.21658, 0.60553, 0.73106])
            .all(|(own, wanted)| (own - wanted).abs() < 1e-4),
        "{written:?}"
    );
}

#[test]
fn grey_colour_and_deep_images_mix_unclipped() {
    let folder = Folder::new();
    for name in ["grey.png", "rgb.png", "rgba.tif", "16-bit.png"] {
        folder.copy(name, &format!("images/{name}"));
        folder.copy("mask-1-bit.png", &format!("masks/{}.png", stem(name.as_ref())));
    }
    let (dataset, preprocessing) = folder.prepare(&["--fit", "patches"]);
    assert_eq!(preprocessing.normalization, [Normalization::PerScan; 3], "one scale would flatten the 8-bit images");
    // Each holds the same ramp in every channel, at its own gain and offset.
    let first = dataset.slices(0, &preprocessing).unwrap().get(0).unwrap();
    assert!(first.len() == 90 && first[..30] == first[60..] && first[29] > 1.7);
    for (at, case) in dataset.cases().iter().enumerate() {
        let cached = dataset.slices(at, &preprocessing).unwrap().get(0).unwrap();
        assert_eq!(cached, preprocessing.slices(&case.image.read().unwrap()).unwrap().get(0).unwrap());
        assert!(cached.iter().zip(&first).all(|(own, first)| (own - first).abs() < 1e-5));
    }
}

#[test]
fn volumes_are_sliced_across_the_coarsest_axis_resampled_and_put_back() {
    let folder = Folder::new();
    // Sagittal slices 5 mm apart, 24 mm by 16 mm, at three resolutions.
    for (name, step) in [("a", 1.0), ("b", 1.0), ("c", 0.5), ("d", 2.0)] {
        let shape = [3, (24.0 / step) as usize, (16.0 / step) as usize];
        let inside = |[x, y, z]: [usize; 3]| x == 2 && (y as f32) < 8.0 / step && (z as f32) < 4.0 / step;
        folder.nifti(&format!("images/{name}.nii"), shape, [5.0, step, step], |at| {
            if inside(at) { 900.0 / step } else { 7.0 }
        });
        folder.nifti(&format!("masks/{name}.nii"), shape, [5.0, step, step], |at| if inside(at) { 117.0 } else { 0.0 });
    }
    let (dataset, preprocessing) = folder.prepare(&[]);
    assert_eq!(
        preprocessing.sizing,
        Sizing {
            fit: Fit::Patches,
            size: Size::square(64),
            spacing: Some([1.0; 2]),
            downsample: 1.0,
            multiple: 32,
            volume: None
        }
    );
    // What a checkpoint carries is enough.
    let carried: Preprocessing = serde_json::from_str(&serde_json::to_string(&preprocessing).unwrap()).unwrap();
    assert!(carried == preprocessing && carried.normalization == [Normalization::PerScan]);
    for case in [0, 2, 3] {
        let slices = carried.slices(&dataset.cases()[case].image.read().unwrap()).unwrap();
        assert_eq!((slices.count(), slices.size()), (3, Size { width: 24, height: 16 }));
        let mut prediction = slices.prediction(false);
        // The bright block is 1/36 of the volume, which puts it 5.9 deviations above the mean.
        (0..3).for_each(|at| {
            prediction.set_slice(at, &slices.get(at).unwrap().iter().map(|value| value - 2.5).collect::<Vec<_>>())
        });
        assert_eq!(prediction.mask, dataset.truth(case).unwrap());
    }
    assert_eq!(carried.classes.foreground[0].value.as_number(), Some(117));
}

#[test]
fn ct_is_windowed_by_the_labelled_tissue_of_the_training_cases() {
    let folder = Folder::new();
    for (name, tissue) in [("a", [20.0, 60.0]), ("b", [500.0, 700.0])] {
        folder.nifti(&format!("images/{name}.nii"), [4, 8, 2], [1.0; 3], |[x, ..]| {
            [tissue[0], tissue[1], -1000.0, 1500.0][x]
        });
        folder.nifti(&format!("masks/{name}.nii"), [4, 8, 2], [1.0; 3], |[x, ..]| f32::from(x < 2));
    }
    let split = Split { train: vec![0], val: vec![], test: vec![1] };
    let dataset = folder.open(&[]);
    let preprocessing = dataset.preprocessing(&split).unwrap();
    let std = (400.0f32 * 32.0 / 31.0).sqrt();
    assert_eq!(preprocessing.normalization, [Normalization::Fixed { mean: 40.0, std, window: Some([20.0, 60.0]) }]);
    assert!(
        dataset
            .slices(0, &preprocessing)
            .unwrap()
            .get(0)
            .unwrap()
            .iter()
            .all(|value| (value.abs() - 20.0 / std).abs() < 1e-6)
    );
    assert_eq!(
        folder.open(&["--modality", "mri"]).preprocessing(&split).unwrap().normalization,
        [Normalization::PerScan]
    );
}

#[test]
fn thin_structures_get_patches_that_find_a_rare_class() {
    let with_mask = |mask: fn(u32, u32) -> u8| {
        let folder = Folder::new();
        folder.save("images/a.png", grey(640, 600, |x, y| 100 * mask(x, y)));
        folder.save("masks/a.png", grey(640, 600, mask));
        folder
    };
    let (_, blob) = with_mask(|x, y| u8::from(x < 200 && y < 200)).prepare(&["--size", "256"]);
    assert_eq!(
        blob.sizing,
        Sizing {
            fit: Fit::Resize,
            size: Size::square(256),
            spacing: None,
            downsample: 1.0,
            multiple: 32,
            volume: None
        }
    );
    let folder = with_mask(|x, y| if (x, y) == (500, 333) { 2 } else { u8::from(x % 40 < 3) });
    assert_eq!(
        folder.prepare(&["--size", "256"]).1.sizing,
        Sizing {
            fit: Fit::Patches,
            size: Size::square(256),
            spacing: None,
            downsample: 1.0,
            multiple: 32,
            volume: None
        }
    );

    let (dataset, preprocessing) = folder.prepare(&["--size", "64"]);
    let batch = fill(&Sampler::new(&dataset, &[0], &preprocessing, 300).unwrap(), 0, 0, 0);
    // One patch in six is placed on it, where chance would find it in one of 94.
    assert!((30..80).contains(&batch.labels.iter().filter(|&&class| class == 2).count()));
    let Normalization::Fixed { mean, std, .. } = preprocessing.normalization[0] else {
        panic!("pictures share one scale")
    };
    assert!(
        batch
            .images
            .iter()
            .zip(&batch.labels)
            .all(|(value, &class)| (value * std + mean - 100.0 * f32::from(class)).abs() < 0.01)
    );
}

#[test]
fn mirroring_is_off_where_classes_keep_to_their_sides() {
    for (swapped, mirror) in [(false, false), (true, true)] {
        let folder = Folder::new();
        for case in 0..4 {
            folder.image(&format!("images/{case}.png"));
            folder.save(
                &format!("masks/{case}.png"),
                grey(16, 16, |x, y| u8::from(y < 8) * (1 + u8::from((x < 8) ^ (swapped && case < 2)))),
            );
        }
        let (dataset, preprocessing) = folder.prepare(&[]);
        assert_eq!(Sampler::new(&dataset, &[0], &preprocessing, 1).unwrap().augmenter.flip, mirror);
        assert_eq!(folder.prepare(&["--mirror", &(!mirror).to_string()]).1.mirror, !mirror);
    }
}

#[test]
fn options_survive_a_config_file() {
    let mut given =
        options(&["--size", "96x64", "--foreground", "0,#00ff00", "--ignore=-1", "--masks", "a", "--resplit"]);
    given.labels.names.insert("0".into(), "membrane".into());
    assert_eq!(toml::from_str::<DataOptions>(&toml::to_string(&given).unwrap()).unwrap(), given);
}

#[test]
fn shape_augmentation_shrinks_shifts_and_bends_some_samples() {
    let mut random = <rand_chacha::ChaCha8Rng as rand::SeedableRng>::seed_from_u64(0);
    let augmenter = Augmenter { shape: Some(100.0), ..PAPER };
    let drawn: Vec<_> = (0..1000).map(|_| augmenter.draw(&mut random)).collect();
    let steps: Vec<f32> = drawn.iter().map(|warp| warp.affine[0].hypot(warp.affine[3])).collect();
    assert!(steps.iter().all(|step| (0.7999..1.35).contains(step)) && steps.iter().any(|&step| step > 1.2));
    assert!(drawn.iter().all(|warp| warp.affine[2].abs().max(warp.affine[5].abs()) <= 10.0));
    assert!((430..570).contains(&drawn.iter().filter(|warp| warp.affine[2] != 0.0).count()));
    assert!((240..360).contains(&drawn.iter().filter(|warp| warp.bend[1][3][3] != 0.0).count()));
}

#[test]
fn intensities_change_in_some_samples_and_only_colours_change_apart() {
    let mut random = <rand_chacha::ChaCha8Rng as rand::SeedableRng>::seed_from_u64(0);
    for (colour, tinted) in [(false, 0..1), (true, 430..570)] {
        let drawn: Vec<_> =
            (0..1000).map(|_| Augmenter { intensity: 1.0, colour, ..PAPER }.draw(&mut random)).collect();
        let count = |changed: fn(&Augmentation) -> bool| drawn.iter().filter(|warp| changed(warp)).count();
        assert!(tinted.contains(&count(|warp| warp.gain[0] != warp.gain[2])));
        assert!((430..570).contains(&count(|warp| warp.gamma != 1.0)));
        assert!([count(|warp| warp.blur > 0.0), count(|warp| warp.noise > 0.0)].iter().all(|n| (100..200).contains(n)));
        assert_eq!(count(|warp| !(0.67..1.5).contains(&warp.gain[0]) || warp.shift[0].abs() > 0.4), 0);
    }
}
