//! Which values of a mask are classes.

use std::path::PathBuf;

use d2hu::data::*;
use image::{GrayImage, ImageBuffer, Luma, LumaA, Rgb, RgbImage, Rgba, RgbaImage};

use crate::folder::*;

fn from_centre(x: u32, y: u32) -> f32 {
    (x as f32 - 30.3).hypot(y as f32 - 33.6)
}

fn disc<T>(outside: T, inside: T) -> impl Fn(u32, u32) -> T
where
    T: Copy,
{
    move |x, y| if from_centre(x, y) < 15.0 { inside } else { outside }
}

fn disc_classes() -> Vec<u8> {
    grey(64, 64, disc(0, 1)).into_raw()
}

/// The disc with an edge that is `width` pixels wide.
fn soft_disc(width: f32) -> GrayImage {
    grey(64, 64, |x, y| (128.0 + 255.0 * (15.0 - from_centre(x, y)) / width).floor() as u8)
}

fn decide(paths: &[PathBuf], flags: &[&str]) -> anyhow::Result<(Vec<String>, Vec<Mask>)> {
    let rule = LabelRule::decide(paths, &options(flags).labels)?;
    let values = rule.classes.foreground.iter().map(|class| class.value.to_string()).collect();
    Ok((values, paths.iter().map(|path| rule.read(path).unwrap()).collect()))
}

fn decide_one(name: &str, mask: impl Into<image::DynamicImage>, flags: &[&str]) -> anyhow::Result<(Vec<String>, Mask)> {
    let folder = Folder::new();
    let (values, mut masks) = decide(&[folder.save(name, mask)], flags)?;
    Ok((values, masks.remove(0)))
}

#[test]
fn every_spelling_of_one_class_is_the_same_mask_alone_and_mixed() {
    let folder = Folder::new();
    let paths = [
        folder.save("one.png", grey(64, 64, disc(0, 1))),
        folder.save("white.png", grey(64, 64, disc(0, 255))),
        folder.save("deep.png", ImageBuffer::from_fn(64, 64, disc(Luma([0u16]), Luma([65535])))),
        folder.save("rgb.bmp", RgbImage::from_fn(64, 64, disc(Rgb([0; 3]), Rgb([255; 3])))),
        folder.save("opaque.png", RgbaImage::from_fn(64, 64, disc(Rgba([0, 0, 0, 255]), Rgba([255; 4])))),
        folder.save("layer.png", ImageBuffer::from_fn(64, 64, disc(LumaA([0u8, 0]), LumaA([0, 255])))),
        folder.save("lossy.jpg", grey(64, 64, disc(0, 255))),
        folder.save("soft.png", soft_disc(2.0)),
        folder.save("softer.png", soft_disc(9.0)),
        folder.nifti("float.nii", [64, 64, 1], [1.0; 3], |[x, y, _]| disc(0.0, 1.0)(x as u32, y as u32)),
        folder.nifti("fractions.nii", [64, 64, 1], [1.0; 3], |[x, y, _]| {
            f32::from(soft_disc(2.0)[(x as u32, y as u32)][0]) / 255.0
        }),
        folder.save("was-lossy.png", image::open(folder.path("lossy.jpg")).unwrap()),
    ];
    for paths in paths.chunks(1).chain([&paths[..], &paths[..2]]) {
        let (values, masks) = decide(paths, &[]).unwrap_or_else(|error| panic!("{paths:?}: {error}"));
        assert_eq!(values.len(), 1, "{paths:?}: {values:?}");
        masks.iter().zip(paths).for_each(|(mask, path)| assert!(mask.classes == disc_classes(), "{path:?}"));
    }
}

#[test]
fn stray_greys_along_an_edge_are_no_classes() {
    let mut mask = grey(64, 64, disc(0, 255));
    for (x, value) in [(26, 3), (28, 60), (30, 100), (32, 17), (34, 90)] {
        mask[(x, 18)] = Luma([value]);
    }
    let (values, mask) = decide_one("a.png", mask, &[]).unwrap();
    assert!(values == ["255"] && mask.classes == disc_classes());
}

#[test]
fn dozens_of_stray_dark_greys_are_background_also_in_patches() {
    for (values, side) in [(14, 6), (40, 4), (48, 3)] {
        let mut mask = grey(64, 64, disc(0, 255));
        (0..values).for_each(|at| mask[(2 + 2 * (at % 30), 2 + 3 * (at / 30))] = Luma([at as u8 + 1]));
        for (patch, value) in [1, 2, 3, values as u8].into_iter().enumerate() {
            (0..side * side).for_each(|at| mask[(3 + 12 * patch as u32 + at % side, 55 + at / side)] = Luma([value]));
        }
        let (found, mask) = decide_one("a.png", mask, &[]).unwrap();
        assert!(found == ["255"] && mask.classes == disc_classes(), "{values}: {found:?}");
    }
    // Twenty solid organs beside a 255 are classes.
    let organs = grey(128, 64, |x, y| if y < 8 { (x / 6 % 21) as u8 } else { disc(0, 255)(x, y) });
    assert_eq!(decide_one("a.png", organs, &[]).unwrap().0.len(), 21);
}

#[test]
fn even_steps_are_classes_also_through_jpeg_and_soft_edges() {
    let band = |x: u32| [0, 255, 85, 170][x as usize / 15 % 4];
    let wanted = grey(60, 32, |x, _| band(x) / 85).into_raw();
    // Each band's first column is blended with its neighbour, by less than half.
    let blended = |x: u32, y: u32| {
        (i32::from(band(x)) + (i32::from(band(x.max(1) - 1)) - i32::from(band(x))) * y as i32 / 70) as u8
    };
    for (name, mask) in [
        ("a.png", grey(60, 32, |x, _| band(x))),
        ("a.jpg", grey(60, 32, |x, _| band(x))),
        ("b.png", grey(60, 32, blended)),
    ] {
        let (values, mask) = decide_one(name, mask, &[]).unwrap();
        assert!(values.len() == 3 && mask.classes == wanted, "{name}: {values:?}");
    }
}

#[test]
fn small_classes_and_gaps_are_kept() {
    let mut mask = grey(64, 64, disc(0, 117));
    (mask[(1, 1)], mask[(62, 1)], mask[(62, 2)]) = (Luma([1]), Luma([5]), Luma([5]));
    let (values, mask) = decide_one("a.png", mask, &[]).unwrap();
    assert_eq!(values, ["1", "5", "117"]);
    assert_eq!([count(&mask, 1), count(&mask, 2)], [1, 2]);
    // Layers one pixel thick, each between its neighbours in value.
    assert_eq!(decide_one("a.png", grey(20, 20, |_, y| y.clamp(7, 14) as u8 - 7), &[]).unwrap().0.len(), 7);
}

#[test]
fn many_numbered_classes_are_not_taken_for_noise() {
    // Sixty organs side by side. Every fifth is a sliver between its neighbours.
    let starts: Vec<u32> = (0..60).map(|class| 4 + 5 * class - 4 * (class / 5)).collect();
    let organs = grey(260, 12, |x, _| starts.partition_point(|&start| start <= x) as u8);
    assert_eq!(decide_one("a.png", organs, &[]).unwrap().0.len(), 60);
    let specks = grey(64, 64, |x, y| if x % 4 < 2 && y % 4 < 2 { (x / 4 + y / 4 * 12) as u8 } else { 0 });
    let classes = decide_one("a.png", specks, &[]).map(|(values, _)| values.len());
    assert!(classes.is_err() || classes.unwrap() > 100, "numbered specks are no soft edge");
    // A class that is named is kept, even among the greys of a soft edge.
    let mut mask = soft_disc(2.0);
    mask[(0, 0)] = Luma([1]);
    assert_eq!(decide_one("a.png", mask, &["--foreground", "1,255"]).unwrap().1.classes[0], 1);
}

#[test]
fn a_doubtful_value_stops_and_a_flag_decides() {
    let outlined = grey(64, 64, |x, y| [255, 128, 0][(from_centre(x, y) - 14.0).clamp(0.0, 2.0) as usize]);
    assert_mentions(
        &message(decide_one("a.png", outlined.clone(), &[])),
        &["128", "a.png", "--labels exact", "--labels threshold"],
    );
    assert_eq!(decide_one("a.png", outlined.clone(), &["--labels", "exact"]).unwrap().0, ["128", "255"]);
    assert_eq!(decide_one("a.png", outlined.clone(), &["--labels", "threshold"]).unwrap().0, ["255"]);
    let (values, mask) = decide_one("a.png", outlined.clone(), &["--ignore", "128"]).unwrap();
    assert_eq!((values.len(), count(&mask, IGNORED)), (1, outlined.iter().filter(|&&value| value == 128).count()));

    // A small class is not lost among the greys of another's soft edge: apart from it, inside it, or in a JPEG.
    for (name, mut mask, corner, side) in [
        ("a.png", soft_disc(2.0), 2, 2),
        ("a.png", soft_disc(2.0), 22, 3),
        ("a.png", soft_disc(2.0), 30, 2),
        ("a.jpg", grey(64, 64, disc(0, 255)), 2, 4),
    ] {
        (0..side * side).for_each(|at| mask[(corner + at % side, corner + at / side)] = Luma([100]));
        match decide_one(name, mask, &[]) {
            Ok((values, _)) => assert_eq!(values.len(), 2, "{name} at {corner}"),
            Err(error) => assert_mentions(&error.to_string(), &["small class"]),
        }
    }
}

#[test]
fn colours_are_classes_also_through_jpeg() {
    let colours = [Rgb([0; 3]), Rgb([255, 0, 0]), Rgb([0, 255, 0])];
    let mask = RgbImage::from_fn(60, 32, |x, _| colours[x as usize / 20]);
    let wanted = grey(60, 32, |x, _| [0, 2, 1][x as usize / 20]).into_raw();
    let (values, read) = decide_one("a.png", mask.clone(), &[]).unwrap();
    assert!(values == ["#00ff00", "#ff0000"] && read.classes == wanted);
    assert_eq!(decide_one("a.jpg", mask.clone(), &[]).unwrap().1.classes, wanted);
    assert_eq!(decide_one("a.png", mask, &["--foreground", "#FF0000"]).unwrap().0, ["#ff0000"]);
}

#[test]
fn foreground_0_picks_the_black_and_is_written_back_black() {
    let folder = Folder::new();
    let path = folder.save("a.png", grey(64, 64, disc(255, 0)));
    let rule = LabelRule::decide(&[&path], &options(&["--foreground", "0"]).labels).unwrap();
    let mask = rule.read(&path).unwrap();
    assert_eq!(mask.classes, disc_classes());
    mask.write(&folder.path("b.png"), &rule.classes).unwrap();
    assert_eq!(image::open(folder.path("b.png")).unwrap(), image::open(path).unwrap());
}

#[test]
fn unclear_backgrounds_and_too_many_values_name_their_flag() {
    assert_mentions(&message(decide_one("a.png", grey(64, 64, disc(2, 1)), &[])), &["--foreground"]);
    let instances = ImageBuffer::from_fn(100, 100, |x, y| Luma([(x / 5 + y / 5 * 20) as u16]));
    assert_mentions(
        &message(decide_one("a.png", instances.clone(), &[])),
        &["400 different values", "--labels nonzero"],
    );
    assert_eq!(count(&decide_one("a.png", instances, &["--labels", "nonzero"]).unwrap().1, 1), 10_000 - 25);
}

#[test]
fn palettes_that_disagree_are_refused() {
    let folder = Folder::new();
    let paths = [("a.png", [0, 0, 0, 255, 255, 255]), ("b.png", [255, 255, 255, 0, 0, 0])].map(|(name, palette)| {
        let mut encoder = png::Encoder::new(std::fs::File::create(folder.path(name)).unwrap(), 2, 1);
        encoder.set_color(png::ColorType::Indexed);
        encoder.set_palette(palette.to_vec());
        encoder.write_header().unwrap().write_image_data(&[0, 1]).unwrap();
        folder.path(name)
    });
    assert_mentions(&message(decide(&paths, &[])), &["palettes disagree", "a.png", "b.png"]);
}

#[test]
fn a_class_of_four_pixels_on_a_soft_edge_gets_a_question() {
    for (value, left) in [(2, 45), (100, 45), (128, 44), (128, 14)] {
        let (folder, mut mask) = (Folder::new(), soft_disc(3.0));
        let clean = folder.save("clean.png", mask.clone());
        (0..4).for_each(|at| mask[(left + at % 2, 33 + at / 2)] = Luma([value]));
        let paths = [clean, folder.save("a.png", mask.clone()), folder.save("b.png", mask)];
        let confirm = |paths: &[PathBuf]| LabelRule::decide(paths, &LabelOptions::default())?.confirm();
        confirm(&paths[..1]).unwrap();
        assert_mentions(&message(confirm(&paths)), &[&format!("the mask value {value} ")]);
        let (_, masks) = decide(&paths, &["--foreground", &format!("255,{value}")]).unwrap();
        assert_eq!(masks[1].classes[33 * 64 + left as usize], 2);
    }
}
