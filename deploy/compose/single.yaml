name: seedbank

services:
  seedbank:
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    environment:
      SEEDBANK_TOKENS: /run/secrets/tokens
      SEEDBANK_ALLOW_PLAINTEXT: "true"
      SEEDBANK_METRICS_LISTEN: 0.0.0.0:9464
    secrets: [tokens]
    healthcheck:
      test: [CMD, seedbank, health]
    # On loopback, since without TLS the tokens travel as plain text.
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:9464:9464"]
    volumes: ["data:/data"]
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

secrets:
  tokens:
    file: ../secrets/tokens.toml

volumes:
  data:
