use rbacd_policy::parse_documents;

#[test]
fn a_file_past_a_limit_is_told_the_limit_and_a_remedy() {
    let anchors: String = (0..50_001).map(|number| format!("- &a{number} x\n")).collect();
    let nested_anchors: String = (0..50).map(|number| format!("&a{number} [")).collect();
    let cases = [
        ("[".repeat(1_000), "this is nested over 64 levels deep"),
        ("---\n".repeat(200_001), "the file has over 200000 documents"),
        (anchors, "the file has over 50000 anchors"),
        (format!("- &a x\n{}", "- *a\n".repeat(50_001)), "the file has over 50000 aliases"),
        (format!("- &a {{}}\n{}", "- <<: *a\n".repeat(10_001)), "the file has over 10000 merge keys (`<<`)"),
        (
            format!("{nested_anchors}{}{}", "x,".repeat(21_000), "]".repeat(50)),
            "the file has over 1000000 keys and values under anchors",
        ),
        (
            format!("- &a {}\n{}", "x".repeat(1 << 20), "- *a\n".repeat(65)),
            "the file has over 64 MiB of text, with what aliases copy",
        ),
    ];
    for (text, message) in cases {
        let fault = parse_documents(&text).expect_err(message);
        assert_eq!(fault.message, message);
        assert!(fault.remedy.contains("split") || fault.remedy.contains("brackets"), "{fault}");
    }
}
