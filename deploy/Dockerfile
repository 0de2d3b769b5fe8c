# From the repository's root: docker build -f deploy/Dockerfile -t seedbank .
FROM rust:1.95-bookworm AS build
# The etcd client's build runs protoc.
RUN apt-get update && apt-get install --yes --no-install-recommends libprotobuf-dev protobuf-compiler
WORKDIR /src
COPY . .
RUN cargo build --locked --release --package seedbank --bin seedbank --features etcd

FROM debian:bookworm-slim
RUN install -d -o 65532 -g 65532 /data
# For servers and etcd members whose certificates a public authority has signed.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/target/release/seedbank /usr/local/bin/
# A number, so that Kubernetes can tell that it is not root.
USER 65532:65532
# The default data directory lies below this. SEEDBANK_DATA_DIR would rule out a cluster.
WORKDIR /data
ENV SEEDBANK_LISTEN=0.0.0.0:50051 SEEDBANK_LOG_FORMAT=json
EXPOSE 50051
ENTRYPOINT ["seedbank"]
CMD ["serve"]
