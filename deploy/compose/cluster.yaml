# All on one host, so this is for trying failover. It does not survive the loss of that host.
name: seedbank-cluster

x-confined: &confined
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-seedbank: &seedbank
  <<: *confined
  build:
    context: ../..
    dockerfile: deploy/Dockerfile
  environment:
    SEEDBANK_ETCD: http://etcd-0:2379,http://etcd-1:2379,http://etcd-2:2379
    SEEDBANK_TOKENS: /run/secrets/tokens
    SEEDBANK_ALLOW_PLAINTEXT: "true"
    SEEDBANK_METRICS_LISTEN: 0.0.0.0:9464
  secrets: [tokens]
  healthcheck:
    test: [CMD, seedbank, health]
  networks: [default, etcd]

x-etcd: &etcd
  <<: *confined
  image: ${ETCD_IMAGE:?name the image of an etcd release, with its registry}
  entrypoint: [etcd]
  networks: [etcd]

x-etcd-settings: &etcd-settings
  ETCD_DATA_DIR: /data/etcd
  ETCD_LISTEN_CLIENT_URLS: http://0.0.0.0:2379
  ETCD_LISTEN_PEER_URLS: http://0.0.0.0:2380
  ETCD_INITIAL_CLUSTER: etcd-0=http://etcd-0:2380,etcd-1=http://etcd-1:2380,etcd-2=http://etcd-2:2380

# Ports are on loopback, since without TLS the tokens travel as plain text.
services:
  seedbank-0:
    <<: *seedbank
    command: [serve, "--advertise=seedbank-0:50051"]
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:9464:9464"]
  seedbank-1:
    <<: *seedbank
    command: [serve, "--advertise=seedbank-1:50051"]
    ports: ["127.0.0.1:50052:50051", "127.0.0.1:9465:9464"]
  seedbank-2:
    <<: *seedbank
    command: [serve, "--advertise=seedbank-2:50051"]
    ports: ["127.0.0.1:50053:50051", "127.0.0.1:9466:9464"]

  etcd-0:
    <<: *etcd
    environment:
      <<: *etcd-settings
      ETCD_NAME: etcd-0
      ETCD_ADVERTISE_CLIENT_URLS: http://etcd-0:2379
      ETCD_INITIAL_ADVERTISE_PEER_URLS: http://etcd-0:2380
    volumes: ["etcd-0:/data"]
  etcd-1:
    <<: *etcd
    environment:
      <<: *etcd-settings
      ETCD_NAME: etcd-1
      ETCD_ADVERTISE_CLIENT_URLS: http://etcd-1:2379
      ETCD_INITIAL_ADVERTISE_PEER_URLS: http://etcd-1:2380
    volumes: ["etcd-1:/data"]
  etcd-2:
    <<: *etcd
    environment:
      <<: *etcd-settings
      ETCD_NAME: etcd-2
      ETCD_ADVERTISE_CLIENT_URLS: http://etcd-2:2379
      ETCD_INITIAL_ADVERTISE_PEER_URLS: http://etcd-2:2380
    volumes: ["etcd-2:/data"]

networks:
  # etcd has no login here, so it stays off the network that other containers join.
  etcd:
    internal: true

secrets:
  tokens:
    file: ../secrets/tokens.toml

volumes:
  etcd-0:
  etcd-1:
  etcd-2:
