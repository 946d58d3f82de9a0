from kenroute.models.backend import Identity as Identity
