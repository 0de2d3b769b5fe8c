//! Metrics, `seedbank bench` and `seedbank top`.

use std::thread;

use serde_json::Value;
use tonic::client::Grpc;
use tonic_prost::ProstCodec;

use crate::harness::*;

#[tokio::test]
async fn metrics_count_by_method_and_code_and_take_no_label_from_a_caller() {
    let server = Server::start();
    server.json("generator create telltale --seed 1 --run telltale");
    server.json("reserve telltale --count 5 --key telltale --run telltale");
    server.cli("generator show absent --run telltale").assert_fails(3, "absent");
    let mut grpc = Grpc::new(server.channel().await);
    grpc.ready().await.unwrap();
    let path = "/seedbank.v1.RunService/telltale".try_into().unwrap();
    grpc.unary(tonic::Request::new(()), path, ProstCodec::<(), ()>::default()).await.unwrap_err();

    for series in [
        r#"seedbank_requests_total{method="SetRandomSeedGenerator",code="OK"}"#,
        r#"seedbank_requests_total{method="DescribeGenerator",code="NOT_FOUND"}"#,
        r#"seedbank_requests_total{method="unknown",code="UNIMPLEMENTED"}"#,
        r#"seedbank_request_duration_seconds_count{method="ReserveStream"}"#,
        "seedbank_reservations_total",
        "seedbank_serving",
    ] {
        eventually(async || server.metric(series) == 1.0).await;
    }
    for series in ["commit_batch_size_count", "sync_duration_seconds_sum", "store_size_bytes"] {
        eventually(async || server.metric(&format!("seedbank_{series}")) > 0.0).await;
    }
    assert!(server.metrics().contains("\nseedbank_queue_depth 0\n"));
    assert!(!server.metrics().contains("telltale"));
}

#[test]
fn bench_reports_exactly_what_it_reserved() {
    let server = Server::start();
    let mut total = 0;
    for flags in
        ["--mode unary --clients 3", "--clients 3 --depth 5 --count 7", "--keyed --depth 2"]
    {
        let report =
            server.json(&format!("bench --generator g --seconds 60 --reservations 200 {flags}"));
        assert_eq!(report["reservations"], "200");
        assert!(
            report["p50_us"].as_f64() <= report["p99_us"].as_f64()
                && report["per_second"].as_f64() > Some(0.0)
        );
        total += number(&report["offsets"]);
        assert_eq!(number(&server.json("generator show g")["offset"]), total);
    }
    assert_eq!((total, &server.json("generator show g")["key_count"]), (3000, &Value::from("200")));
    let timed = server.json("bench --generator g --clients 2 --seconds 0.1");
    assert_eq!(
        number(&server.json("generator show g")["offset"]),
        total + number(&timed["offsets"])
    );
}

#[test]
fn top_puts_the_busiest_first() {
    let server = Server::start();
    server.json("generator create idle --seed 1 --run a");
    server.json("generator create busy --seed 1 --run b");
    let frames = thread::scope(|scope| {
        let watching = scope.spawn(|| server.cli("top --count 5 --interval 0.2 -o json").success());
        while !watching.is_finished() {
            server.json("reserve busy --count 1000 --run b");
        }
        watching.join().unwrap()
    });
    let frames: Vec<Value> =
        frames.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(frames.len(), 5);
    let frame = frames.iter().find(|it| it["runs"][0]["run"] == "b").unwrap();
    let [busy, idle] = [0, 1].map(|row| &frame["generators"][row]);
    assert!(
        busy["name"] == "busy"
            && number(&busy["offsets_per_second"]) > 0
            && number(&busy["offset"]) >= 1000
    );
    assert_eq!([&idle["name"], &idle["offsets_per_second"]], ["idle", "0"]);
    server.cli("top --count 1 --run absent").assert_fails(3, "no run");
    let table = server.cli("top --count 1 --interval 0.01 --run a").success();
    assert!(table.contains("OFFSETS PER SECOND") && !table.contains("busy"), "{table}");
}
