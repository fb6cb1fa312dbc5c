use d2hu::data::{Class, Classes, Grid, Label, Mask, Scan};
use npyz::WriterBuilder;

use crate::sandbox::{Sandbox, TINY};

/// Writes NIfTI whose values are `value` of each voxel's indices.
fn write(sandbox: &Sandbox, name: &str, grid: &Grid, value: impl Fn([usize; 3]) -> u8) {
    let label = |value| Label::number(value).unwrap();
    let foreground =
        (1..=254).map(|value| Class { value: label(value), name: String::new(), colour: [0; 3] }).collect();
    let [width, height, _] = grid.shape;
    let classes =
        (0..grid.voxels()).map(|at| value([at % width, at / width % height, at / (width * height)])).collect();
    let mask = Mask { grid: grid.clone(), classes };
    mask.write(&sandbox.fresh(name), &Classes { background: label(0), foreground, paletted: false }).unwrap();
}

/// Coarsest along x, so that the slices are not those of the file.
pub fn grid() -> Grid {
    Grid::plain([6, 50, 40]).with_affine([[-4.0, 0.0, 0.0, 12.5], [0.0, 0.5, 0.0, -30.0], [0.0, 0.0, 0.75, 7.0]])
}

/// A noisy volume with a slanted tube, and its mask, in `data`.
pub fn write_case(sandbox: &Sandbox, case: usize, grid: &Grid) {
    let inside =
        |[x, y, z]: [usize; 3]| x > 0 && y.abs_diff(12 + 5 * case).pow(2) + z.abs_diff(14 + 2 * x).pow(2) < 100;
    let noise = |[x, y, z]: [usize; 3]| ((x * 31 + y * 73 + z * 151 + case).pow(2) % 41) as u8;
    write(sandbox, &format!("data/images/v{case}.nii.gz"), grid, |at| noise(at) + 150 * u8::from(inside(at)));
    write(sandbox, &format!("data/masks/v{case}.nii.gz"), grid, |at| 3 * u8::from(inside(at)));
}

#[test]
fn volumes_are_predicted_and_scored_on_their_own_grid() {
    let sandbox = Sandbox::new();
    (0..5).for_each(|case| write_case(&sandbox, case, &grid()));
    sandbox.run(&format!("train data --out run {TINY} --epochs 8 --rate 0.01"));
    sandbox.run("predict run data/images --out masks --probabilities --overlays --device cpu");
    for file in ["masks/v0.nii.gz", "masks/probabilities/3/v0.nii.gz"] {
        assert_eq!(Scan::read(&sandbox.path(file)).unwrap().grid, grid());
    }
    let (tested, all) =
        (sandbox.json("run/test.json"), sandbox.run_json("eval masks data/masks --json --probabilities"));
    assert!(all["unit"] == "mm" && all["mean"]["dice"].as_f64().unwrap() > 0.8, "{}", all["mean"]);
    assert!(all["cases"].as_array().unwrap().contains(&tested["cases"][0]));

    let stretched = grid().with_affine([[-4.0, 0.0, 0.0, 12.5], [0.0, 0.6, 0.0, -30.0], [0.0, 0.0, 0.75, 7.0]]);
    write_case(&sandbox, 0, &stretched);
    sandbox.refuses("train run --resume --epochs 9", 1, "spacing has changed");
}

/// A ball of 7 mm in a volume of 24 by 24 by 40 mm, whose slices are `mm` apart.
pub fn write_ball(sandbox: &Sandbox, folder: &str, case: usize, mm: f64) {
    let affine = [[1.0, 0.0, 0.0, 0.0], [0.0, 1.0, 0.0, 0.0], [0.0, 0.0, mm, 0.0]];
    let grid = Grid::plain([24, 24, (40.0 / mm) as usize]).with_affine(affine);
    let inside = |[x, y, z]: [usize; 3]| {
        let across = (z as f64 + 0.5) * mm - (10 + 4 * case) as f64;
        (x.abs_diff(9 + case).pow(2) + y.abs_diff(14 - case).pow(2)) as f64 + across * across < 49.0
    };
    let noise = |[x, y, z]: [usize; 3]| ((x * 31 + y * 73 + z * 151 + case).pow(2) % 41) as u8;
    write(sandbox, &format!("{folder}/images/v{case}.nii.gz"), &grid, |at| noise(at) + 150 * u8::from(inside(at)));
    write(sandbox, &format!("{folder}/masks/v{case}.nii.gz"), &grid, |at| u8::from(inside(at)));
}

/// With six cases in `data`, for [`IN_3D`].
fn with_balls() -> Sandbox {
    let sandbox = Sandbox::new();
    (0..6).for_each(|case| write_ball(&sandbox, "data", case, 1.0));
    sandbox
}

/// Its patches are smaller than the volumes along every axis.
pub const IN_3D: &str = "--width 8 --levels 3 --stride 2 --size 16 --depth 16 --downsample 1 --rate 0.01 --device cpu";

#[test]
fn a_3d_network_finds_a_ball_at_any_slice_spacing_alone_and_with_a_2d_one() {
    let sandbox = with_balls();
    assert!(sandbox.run(&format!("train data --out run {IN_3D} --steps 120")).err.contains("patches of 16x16x16"));
    sandbox.run(&format!("train data --out slices {TINY} --steps 60 --rate 0.01"));
    for (case, mm) in [(1, 1.0), (2, 0.5), (3, 2.0)] {
        write_ball(&sandbox, "new", case, mm);
    }
    for (out, flags) in [("alone", ""), ("together", "--ensemble slices")] {
        sandbox.run(&format!("predict run new/images --out {out} --device cpu {flags}"));
        let scores = sandbox.run_json(&format!("eval {out} new/masks --json"));
        let dice: Vec<f64> =
            scores["cases"].as_array().unwrap().iter().map(|case| case["dice"].as_f64().unwrap()).collect();
        assert!(dice.len() == 3 && dice.iter().all(|&dice| dice > 0.88), "{out}: {dice:?}");
    }
}

#[test]
fn a_3d_run_resumes_and_repeats_bit_for_bit() {
    let (sandbox, train) = (with_balls(), format!("train data {IN_3D} --schedule constant --average false"));
    sandbox.run(&format!("{train} --out run --epochs 1"));
    sandbox.run("train run --resume --epochs 2");
    sandbox.run("train --config run/config.toml --out again");
    assert!(sandbox.checkpoint("run/last.safetensors").arrays == sandbox.checkpoint("again/last.safetensors").arrays);
    sandbox.refuses("train data --out other --init run --dimensions 2", 2, "has 3 dimensions");
    assert!(sandbox.run("train data --out tuned --init run --steps 1").err.contains("D2HU-Net in 3D"));
}

#[test]
fn the_slices_decide_between_two_and_three_dimensions_unless_a_flag_does() {
    let sandbox = with_balls();
    (0..6).for_each(|case| write_ball(&sandbox, "thick", case, 5.0));
    for (at, (flags, words)) in [
        ("data", "in 3D (the volumes have about 40 slices"),
        ("data --dimensions 2", "on slices (as chosen)"),
        ("data --size 32", "on slices (the size or the network"),
        ("thick", "on slices (the volumes have only about 8 slices)"),
        ("thick --dimensions 3", "in 3D (as chosen)"),
    ]
    .into_iter()
    .enumerate()
    {
        let printed = sandbox.run(&format!("train {flags} --out run{at} --steps 1 --device cpu")).err;
        assert!(printed.contains(words), "{flags}: {printed}");
    }
    // Pixels of 1 mm are halved twice before they catch up with slices of 5 mm.
    assert!(sandbox.text("run4/config.toml").contains("planar = 2"));
    sandbox.refuses("train data --out no --dimensions 3 --model double-unet-plus", 2, "has 2 dimensions");
    sandbox.refuses("train --demo --out no --dimensions 3", 2, "these are pictures");
}

#[test]
fn a_spacing_that_is_given_counts_for_files_that_have_none() {
    let sandbox = Sandbox::new();
    for case in 0..5 {
        let inside = |at: usize| (at % 16).abs_diff(5 + case) < 3 && (at / 16 % 16).abs_diff(8) < 4;
        let noise = |at: usize| ((at * 31 + case * 57).pow(2) % 41) as u8;
        for (kind, value) in [
            ("images", &(|at| noise(at) + 150 * u8::from(inside(at))) as &dyn Fn(usize) -> u8),
            ("masks", &|at| u8::from(inside(at))),
        ] {
            let file = std::fs::File::create(sandbox.fresh(&format!("data/{kind}/v{case}.npy"))).unwrap();
            let mut writer =
                npyz::WriteOptions::new().default_dtype().shape(&[20, 16, 16]).writer(file).begin_nd().unwrap();
            writer.extend((0..20 * 16 * 16).map(value)).and_then(|()| writer.finish()).unwrap();
        }
    }
    let train = "train data --steps 1 --device cpu";
    assert!(sandbox.run(&format!("{train} --out cubes")).err.contains("in 3D"));
    assert!(
        sandbox
            .run(&format!("{train} --out thick --spacing 1,1,8"))
            .err
            .contains("on slices (slices are 8 times as thick")
    );
    assert_eq!(sandbox.json("thick/test.json")["unit"], "mm");
    sandbox.refuses(&format!("{train} --out no --spacing 1,1"), 2, "--spacing takes three numbers");
}

#[test]
fn each_axis_has_its_own_spacing_however_the_prediction_is_stored() {
    let sandbox = Sandbox::new();
    write(&sandbox, "truth.nii.gz", &grid(), |at| u8::from(at == [1, 10, 10]));
    // The same space with x running the other way. The voxel is at [2, 16, 26] of the truth: 4, 3 and 12 mm away.
    let flipped = grid().with_affine([[4.0, 0.0, 0.0, -7.5], [0.0, 0.5, 0.0, -30.0], [0.0, 0.0, 0.75, 7.0]]);
    write(&sandbox, "found.nii.gz", &flipped, |at| u8::from(at == [3, 16, 26]));
    assert_eq!(sandbox.run_json("eval found.nii.gz truth.nii.gz --json")["mean"]["mssd"], 13.0);
}

#[test]
fn a_prediction_with_no_spacing_does_not_turn_pixels_into_millimetres() {
    let sandbox = Sandbox::new();
    image::GrayImage::from_fn(8, 8, |x, _| [u8::from(x < 4)].into()).save(sandbox.path("truth.png")).unwrap();
    write(&sandbox, "found.nii.gz", &Grid::plain([8, 8, 1]), |[x, ..]| u8::from(x < 4));
    assert_eq!(sandbox.run_json("eval found.nii.gz truth.png --json")["unit"], "px");
}

#[test]
fn a_cropped_true_mask_is_scored_on_the_grid_of_its_prediction() {
    let sandbox = Sandbox::new();
    let cropped =
        Grid::plain([2, 2, 2]).with_affine([[-4.0, 0.0, 0.0, 8.5], [0.0, 0.5, 0.0, -25.0], [0.0, 0.0, 0.75, 7.0]]);
    write(&sandbox, "truth.nii.gz", &cropped, |[x, ..]| u8::from(x == 0));
    // Those four voxels, and as many outside the crop.
    write(&sandbox, "found.nii.gz", &grid(), |[x, y, z]| u8::from(x == 1 && (10..14).contains(&y) && z < 2));
    let dice = sandbox.run_json("eval found.nii.gz truth.nii.gz --json")["mean"]["dice"].as_f64().unwrap();
    assert!((dice - 2.0 / 3.0).abs() < 1e-9, "{dice}");
}
