# Empty, so that no key is ever committed and a later `apply` leaves yours alone. The bridges wait until it is filled:
#   kubectl -n turnbridge patch secret turnbridge-keys -p "{\"stringData\":{\"api-key\":\"$KEY\"}}"
# engine-api-key and hf-token are optional.
apiVersion: v1
kind: Secret
metadata:
  name: turnbridge-keys
type: Opaque
