use d2hu::data::*;

#[test]
fn the_demo_gives_batches_and_its_truth_comes_back() {
    let (folder, cache) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    write_demo(folder.path()).unwrap();
    let dataset = Dataset::open_with_cache(folder.path(), &DataOptions::default(), cache.path()).unwrap();
    let split = dataset.split(Ratios::default(), 0).unwrap();
    assert_eq!([split.train.len(), split.val.len(), split.test.len()], [112, 16, 32]);
    let preprocessing = dataset.preprocessing(&split).unwrap();
    println!("{}", Summary::new(&dataset, &split, &preprocessing));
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
