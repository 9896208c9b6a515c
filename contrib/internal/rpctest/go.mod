module github.com/onceward/onceward/contrib/internal/rpctest

go 1.26.0

replace (
	github.com/onceward/onceward => ../../..
	github.com/onceward/onceward/contrib/onceconnect => ../../onceconnect
	github.com/onceward/onceward/contrib/onceconnectv2 => ../../onceconnectv2
	github.com/onceward/onceward/contrib/oncegrpc => ../../oncegrpc
	github.com/onceward/onceward/contrib/oncerpc => ../../oncerpc
	github.com/onceward/onceward/examples/rpc => ../../../examples/rpc
)

require (
	connectrpc.com/connect v1.21.1
	connectrpc.com/connect/v2 v2.0.2
	github.com/onceward/onceward v0.0.0
	github.com/onceward/onceward/contrib/onceconnect v0.0.0
	github.com/onceward/onceward/contrib/onceconnectv2 v0.0.0
	github.com/onceward/onceward/contrib/oncegrpc v0.0.0
	github.com/onceward/onceward/contrib/oncerpc v0.0.0
	github.com/onceward/onceward/examples/rpc v0.0.0
	github.com/stretchr/testify v1.12.1
	google.golang.org/genproto/googleapis/rpc v0.0.0-20261214173527-5f09e1c32006
	google.golang.org/grpc v1.86.0
	google.golang.org/protobuf v1.36.12
)

require (
	github.com/dunglas/httpsfv v1.1.2 // indirect
	github.com/go-json-experiment/json v1.27.2 // indirect
	github.com/google/btree v1.1.3 // indirect
	github.com/vmihailenco/msgpack/v5 v5.4.1 // indirect
	github.com/vmihailenco/tagparser/v2 v2.0.0 // indirect
	go.etcd.io/bbolt v1.5.1 // indirect
	go.yaml.in/yaml/v3 v3.0.6 // indirect
	golang.org/x/net v0.62.0 // indirect
	golang.org/x/sync v0.25.0 // indirect
	golang.org/x/sys v0.50.0 // indirect
	golang.org/x/text v0.44.0 // indirect
)
